"""What tells one decoder from another."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["swiglu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each part, by default as Llama's does."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None  # without one, positions are rotary
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are within a layer. One name in a tuple means that the parts are stored fused.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None  # of queries and of keys
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    max_positions: int
    layer_count: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool
    norm: Literal["rms", "layer"] = "rms"
    activation: Activation = "swiglu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # None is head_dim ** -0.5
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of what attention and the MLP add to the residual stream
    logit_scale: float = 1.0
    names: Names = Names()

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise ValueError(f"it gives {value} for {name}")
        if self.query_heads % self.kv_heads:
            raise ValueError("its attention heads are no multiple of its key-value heads")
