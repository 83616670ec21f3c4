"""What tells one decoder from another."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Activation = Literal["swiglu", "geglu", "gelu", "gelu_tanh"]
LayerKind = Literal["full", "window", "linear"]


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each part, by default as Llama's does."""

    embedding: str = "model.embed_tokens"
    position_embedding: str | None = None
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are within a layer. One name in a tuple means that the parts are stored fused.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None  # of queries and of keys
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None
    linear_attention: str = "linear_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_output: str = "mlp.down_proj"
    mlp_output_norm: str | None = None
    experts: str = "mlp"
    expert_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]


class LayerSpec(NamedTuple):
    kind: LayerKind = "full"
    rope: str | None = ""  # its key in the config's RoPE settings, if they have keys; None for none
    has_experts: bool = False


class ExpertsSpec(NamedTuple):
    total: int
    chosen: int
    width: int
    renormalizes: bool


class LinearSpec(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied_head: bool = False
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    activation: Activation = "swiglu"
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    rotary_share: float = 1.0  # of a head, from its start
    rope_sections: tuple[int, ...] | None = None  # of the frequencies, for multimodal RoPE
    window: int | None = None
    attention_scale: float | None = None  # None is head_dim ** -0.5
    attention_softcap: float | None = None
    attention_gate: bool = False  # stored after each query head, for that head's output
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of what attention and the MLP add to the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    experts: ExpertsSpec | None = None
    linear: LinearSpec | None = None
    names: Names = Names()

    def __post_init__(self) -> None:
        sizes = vars(self) | {"layers": len(self.layers)}
        for part in (self.experts, self.linear):
            sizes |= part._asdict() if part else {}
        for name, value in sizes.items():
            if (type(value) is int and value < 1) or (name.endswith("softcap") and value == 0):
                raise ValueError(f"it gives {value} for {name}")
        if self.query_heads % self.kv_heads:
            raise ValueError("its attention heads are no multiple of its key-value heads")
        if self.linear and self.linear.value_heads % self.linear.key_heads:
            raise ValueError("its linear value heads are no multiple of their key heads")
        if self.experts and self.experts.chosen > self.experts.total:
            raise ValueError("it sends a token to more experts than there are")
        if not 0 < self.rotary_dim <= self.head_dim or self.rotary_dim % 2 or self.head_dim % 2:
            raise ValueError(f"it rotates {self.rotary_dim} of a head's {self.head_dim} dimensions")
        if self.rope_sections and 2 * sum(self.rope_sections) != self.head_dim:
            raise ValueError("its mrope_section does not add up to half of a head")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def least_weight_count(self) -> int:
        """The large matrices alone."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)
        return self.layer_weight_count + embeddings

    @property
    def layer_weight_count(self) -> int:
        mlp = self.intermediate_size * (3 if self.activation.endswith("glu") else 2)
        experts = 3 * self.experts.total * self.experts.width if self.experts else 0
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_dim
        rows = sum(
            attention * (layer.kind != "linear") + (experts if layer.has_experts else mlp)
            for layer in self.layers
        )
        return rows * self.hidden_size
