"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from typing import Any

from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext, Parameter
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import require

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class GPT2Block(DecoderLayer):
    """Attention and then an MLP without a gate, each after a LayerNorm."""

    input_layernorm: LayerNorm

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, eps = config.n_embd, config.layer_norm_epsilon
        self.input_layernorm = LayerNorm(build.at("ln_1"), size, eps)
        self.self_attn = SelfAttention(
            build.at("attn"),
            size,
            num_heads=config.n_head,
            num_kv_heads=config.n_head,
            head_dim=size // config.n_head,
            rope=None,
            qkv_bias=True,
            output_bias=True,
            qkv_names=("c_attn",) * 3,
            output_name="c_proj",
            transposed=True,
        )
        self.post_attention_layernorm = LayerNorm(build.at("ln_2"), size, eps)
        self.mlp = MLP(
            build.at("mlp"),
            size,
            config.n_inner or 4 * size,
            _ACTIVATIONS[config.activation_function],
            bias=True,
            up_names=("c_fc",),
            down_name="c_proj",
            transposed=True,
        )

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden = self.self_attn(self.input_layernorm(hidden), ctx, residual=hidden)
        return self.mlp(self.post_attention_layernorm(hidden), ctx, residual=hidden)


class GPT2LMHeadModel(CausalLM):
    """Its context cannot be longer than its table of positions."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "activation_function", *_ACTIVATIONS)
        require(config, "scale_attn_weights", True)
        require(config, "scale_attn_by_inverse_layer_idx", False)
        require(config, "add_cross_attention", False)
        if config.n_positions < build.max_positions:  # as a draft model
            raise StartupError(f"it has fewer positions than the model's {build.max_positions}")
        super().__init__(
            config,
            build,
            norm=LayerNorm(build.at("transformer.ln_f"), config.n_embd, config.layer_norm_epsilon),
            positions=Parameter("transformer.wpe.weight", config.n_positions, config.n_embd),
            embedding_name="transformer.wte",
            layers_name="transformer.h",
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return GPT2Block(config, build)
