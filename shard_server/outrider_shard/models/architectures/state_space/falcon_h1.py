"""Falcon-H1: each layer has Mamba2 and attention side by side."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.state_space import jamba
from outrider_shard.models.causal_lm import CachingLayer, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require


class FalconH1DecoderLayer(DecoderLayer):
    """The multiplier of a block's input is in the norm before it."""

    input_layernorm: RMSNorm

    def __init__(self, config: Any, build: BuildContext) -> None:
        def norm(name: str, scale: float) -> RMSNorm:
            return RMSNorm(build.at(name), config.hidden_size, config.rms_norm_eps, scale=scale)

        require(config, "mlp_bias", False)
        if config.mamba_norm_before_gate:
            require(config, "mamba_rms_norm", False)
        self.mamba_norm = norm("input_layernorm", config.ssm_in_multiplier)
        self.mamba = jamba.make_mamba2(
            config,
            build,
            output_bias=config.projectors_bias,
            norm_eps=config.rms_norm_eps if config.mamba_rms_norm else None,
            input_scales=config.ssm_multipliers,
            output_scale=config.ssm_out_multiplier,
        )
        self.input_layernorm = norm("input_layernorm", config.attention_in_multiplier)
        self.self_attn = llama.make_attention(
            config,
            build,
            bias=config.attention_bias,
            scale=config.key_multiplier * head_dim_of(config) ** -0.5,
            output_scale=config.attention_out_multiplier,
        )
        # The gate's multiplier reaches the values too, so the output is divided by it.
        gate, down = config.mlp_multipliers
        self.pre_ff_layernorm = norm("pre_ff_layernorm", gate)
        self.mlp = jamba.make_mlp(config, build, output_scale=down / gate)

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        return [self.self_attn, self.mamba]

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        mixed = self.mamba.mix(self.mamba_norm(hidden), ctx, ctx.caches[1])
        hidden = self.self_attn(self.input_layernorm(hidden), ctx, residual=hidden)
        hidden = self.mamba.out_proj(ctx.prune(mixed), hidden, ctx.lora_slots)
        return self.mlp(self.pre_ff_layernorm(hidden), ctx, residual=hidden)


class FalconH1ForCausalLM(jamba.JambaForCausalLM):
    """With multipliers for the embeddings, the logits and most projections."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(
            config,
            build,
            embedding_scale=config.embedding_multiplier,
            logit_scale=config.lm_head_multiplier,
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return FalconH1DecoderLayer(config, build)
