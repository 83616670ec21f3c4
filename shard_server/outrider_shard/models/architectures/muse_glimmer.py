"""The text model of Muse Glimmer: sandwich norms, gated attention, and layers without RoPE."""

from typing import Any

from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require, sliding_window_of
from outrider_shard.models.sandwich_lm import SandwichLayer, SandwichLM


class MuseGlimmerTextModel(SandwichLM):
    """It norms its embeddings, and scales and soft-caps its logits."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "attention_bias", False)
        check_positive(qk_scale_factor=config.qk_scale_factor)
        size = config.hidden_size
        super().__init__(
            config,
            build,
            norm=RMSNorm(build.at("model.norm"), size, config.rms_norm_eps),
            embedding_norm=_unweighted_norm(config, build, size),
            logit_scale=config.output_multiplier,
            logit_softcap=config.final_logit_softcapping,
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        head_dim = head_dim_of(config)
        # As in transformers, a layer's theta only says whether it has the model's RoPE.
        self_attn = llama.make_attention(
            config,
            build,
            rope=get_rope(build, config, head_dim) if config.layer_rope_theta[index] else None,
            scale=config.qk_scale_factor * head_dim**-0.5,
            sliding_window=sliding_window_of(config, index),
            q_norm=_unweighted_norm(config, build, head_dim),
            k_norm=_unweighted_norm(config, build, head_dim),
            output_gate="gate_proj",
        )
        activation = llama.gated_activation(config, "hidden_activation")
        mlp = MLP(build.at("mlp"), config.hidden_size, config.intermediate_size, activation)
        eps = config.post_norm_eps
        return SandwichLayer(config, build, self_attn, mlp, offset=1.0, post_norm_eps=eps)


def _unweighted_norm(config: Any, build: BuildContext, size: int) -> RMSNorm:
    return RMSNorm(build, size, config.rms_norm_eps, weight_name=None)
