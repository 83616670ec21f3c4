"""Gemma 2, and the text model of Gemma 3."""

from typing import Any

from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import (
    head_dim_of,
    layer_type_of,
    require,
    sliding_window_of,
)
from outrider_shard.models.sandwich_lm import SandwichLayer, SandwichLM


class Gemma2ForCausalLM(SandwichLM):
    """It scales its embeddings, and soft-caps attention scores and logits."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "use_bidirectional_attention", None, False)
        super().__init__(
            config,
            build,
            norm=_norm(config, build.at("model.norm")),
            embedding_scale=config.hidden_size**0.5,
            logit_softcap=config.final_logit_softcapping,
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return _make_layer(config, index, build)


class Gemma3ForCausalLM(Gemma2ForCausalLM):
    """It norms query and key heads in place of the soft caps, and has a RoPE per type of layer."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        # transformers' classes for it disagree on whether the soft caps apply. No model has them.
        require(config, "attn_logit_softcapping", None)
        require(config, "final_logit_softcapping", None)
        head_dim = head_dim_of(config)
        layer_type = layer_type_of(config, index, "sliding_attention")
        return _make_layer(
            config,
            index,
            build,
            rope=get_rope(build, config, head_dim, layer_type=layer_type),
            q_norm=_norm(config, build.at("self_attn.q_norm"), head_dim),
            k_norm=_norm(config, build.at("self_attn.k_norm"), head_dim),
        )


def _make_layer(config: Any, index: int, build: BuildContext, **attention: Any) -> SandwichLayer:
    self_attn = llama.make_attention(
        config,
        build,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping,
        sliding_window=sliding_window_of(config, index),
        bias=config.attention_bias,
        **attention,
    )
    activation = llama.gated_activation(config, "hidden_activation")
    mlp = MLP(build.at("mlp"), config.hidden_size, config.intermediate_size, activation)
    return SandwichLayer(config, build, self_attn, mlp, offset=1.0)


def _norm(config: Any, build: BuildContext, size: int | None = None) -> RMSNorm:
    return RMSNorm(build, size or config.hidden_size, config.rms_norm_eps, offset=1.0)
