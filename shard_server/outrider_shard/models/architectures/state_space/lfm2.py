"""LFM2 and LFM2-MoE: a short convolution or attention, and then a feed-forward block."""

from typing import Any

from outrider_kernels.ops import TopKRouting
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.state_space import ShortConv
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.state_space.block import Mixer, MixerBlock
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, layer_type_of


class Lfm2ForCausalLM(CausalLM):
    """LFM2 and LFM2.5. Despite its name, `embedding_norm` comes last."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(config, build, norm=_norm(config, build.at("model.embedding_norm")))

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mixer: Mixer
        if layer_type_of(config, index, "conv") == "conv":
            options = {"conv_kernel": config.conv_L_cache, "bias": config.conv_bias}
            mixer = ShortConv(build.at("conv"), config.hidden_size, **options)
        else:
            q_norm, k_norm = (
                RMSNorm(build.at(f"self_attn.{name}"), head_dim_of(config), config.norm_eps)
                for name in ("q_layernorm", "k_layernorm")
            )
            mixer = llama.make_attention(
                config, build, q_norm=q_norm, k_norm=k_norm, output_name="out_proj"
            )
        first, second = (_norm(config, build.at(name)) for name in ("operator_norm", "ffn_norm"))
        mlp = self.make_feed_forward(config, index, build.at("feed_forward"))
        return MixerBlock(first, mixer, second, mlp)

    def make_feed_forward(self, config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
        width = config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if (multiplier := config.block_ffn_dim_multiplier) is not None:
                step = config.block_multiple_of
                width = -(-int(multiplier * width) // step) * step
        return _mlp(config, build, width)


class Lfm2MoeForCausalLM(Lfm2ForCausalLM):
    """With experts in all but its first layers."""

    def make_feed_forward(self, config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
        if index < config.num_dense_layers:
            return _mlp(config, build, config.intermediate_size)
        routing = TopKRouting(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            scoring="sigmoid",
            scale=config.routed_scaling_factor,
            epsilon=1e-6,
        )
        bias = "expert_bias" if config.use_expert_bias else None
        return FusedMoE(
            build,
            config.hidden_size,
            config.moe_intermediate_size,
            num_experts=config.num_experts,
            routing=routing,
            layout=MoELayout(projections=("w1", "w3", "w2"), correction_bias=bias),
        )


def _mlp(config: Any, build: BuildContext, width: int) -> MLP:
    return MLP(build, config.hidden_size, width, "swiglu", up_names=("w1", "w3"), down_name="w2")


def _norm(config: Any, build: BuildContext) -> RMSNorm:
    return RMSNorm(build, config.hidden_size, config.norm_eps)
