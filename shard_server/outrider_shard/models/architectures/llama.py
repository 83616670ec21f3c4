"""Llama, and the block that its relatives share: each of them overrides `make_layer`."""

from functools import partial
from typing import Any

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.linear_attention import DeltaRuleLayer
from outrider_shard.layers.mlp import MLP, Activation
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu_new": "geglu",
    "gelu_pytorch_tanh": "geglu",
}


class LlamaDecoderLayer(DecoderLayer):
    """Attention and then a feed-forward block, each after an RMSNorm."""

    input_layernorm: RMSNorm

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        self_attn: SelfAttention | LatentAttention | DeltaRuleLayer,
        mlp: MLP | FusedMoE,
        norm_offset: float = 0.0,
    ) -> None:
        norm = partial(
            RMSNorm, size=config.hidden_size, eps=config.rms_norm_eps, offset=norm_offset
        )
        self.input_layernorm = norm(build.at("input_layernorm"))
        self.self_attn = self_attn
        self.post_attention_layernorm = norm(build.at("post_attention_layernorm"))
        self.mlp = mlp

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden = self.self_attn(self.input_layernorm(hidden), ctx, residual=hidden)
        return self.mlp(self.post_attention_layernorm(hidden), ctx, residual=hidden)


class LlamaForCausalLM(CausalLM):
    """Llama 1 to 3."""

    def __init__(self, config: Any, build: BuildContext, **scales: Any) -> None:
        norm = RMSNorm(build.at("model.norm"), config.hidden_size, config.rms_norm_eps)
        super().__init__(config, build, norm=norm, **scales)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = make_attention(config, build, bias=config.attention_bias)
        mlp = make_mlp(config, build, bias=config.mlp_bias)
        return LlamaDecoderLayer(config, build, attention, mlp)


def make_attention(
    config: Any, build: BuildContext, *, bias: bool = False, **options: Any
) -> SelfAttention:
    """Grouped-query attention of the config's sizes, with its RoPE unless `options` give `rope`."""
    if "rope" not in options:
        options["rope"] = get_rope(build, config, head_dim_of(config))
    return SelfAttention(
        build.at("self_attn"),
        config.hidden_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim_of(config),
        qkv_bias=options.pop("qkv_bias", bias),
        output_bias=bias,
        **options,
    )


def make_mlp(config: Any, build: BuildContext, **options: Any) -> MLP:
    """A gated MLP of the config's sizes."""
    sizes = config.hidden_size, config.intermediate_size
    return MLP(build.at("mlp"), *sizes, gated_activation(config), **options)


def gated_activation(config: Any, setting: str = "hidden_act") -> Activation:
    require(config, setting, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]
