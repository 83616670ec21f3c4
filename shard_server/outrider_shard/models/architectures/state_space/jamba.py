"""Jamba and Bamba: a Mamba layer or attention, and then a feed-forward block."""

from functools import partial
from typing import Any

from outrider_kernels.ops import TopKRouting
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.layers.state_space import Mamba2Mixer, MambaMixer
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.state_space.block import Mixer, MixerBlock
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, layer_type_of, require


class JambaForCausalLM(CausalLM):
    """The first Mamba's mixer with dt, B and C normed, attention without RoPE, and experts."""

    def __init__(self, config: Any, build: BuildContext, **scales: Any) -> None:
        require(config, "hidden_act", "silu", "swish")
        norm = _norm(config, build.at("model.final_layernorm"))
        super().__init__(config, build, norm=norm, **scales)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mixer: Mixer
        if layer_type_of(config, index, "linear_attention") == "full_attention":
            mixer = llama.make_attention(config, build, rope=None)
        else:
            mixer = MambaMixer(
                build.at("mamba"),
                config.hidden_size,
                channels=config.mamba_expand * config.hidden_size,
                state_size=config.mamba_d_state,
                dt_rank=config.mamba_dt_rank,
                conv_kernel=config.mamba_d_conv,
                conv_bias=config.mamba_conv_bias,
                bias=config.mamba_proj_bias,
                make_norm=partial(RMSNorm, eps=config.rms_norm_eps),
            )
        if config.layers_num_experts[index] <= 1:
            return _block(config, build, mixer, make_mlp(config, build))
        moe = FusedMoE(
            build.at("feed_forward"),
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_experts,
            routing=TopKRouting(config.num_experts_per_tok, renormalize=False),
            layout=MoELayout(router="router"),
        )
        return _block(config, build, mixer, moe)


class BambaForCausalLM(JambaForCausalLM):
    """Jamba's block with Mamba2, partial RoPE and no experts."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mixer: Mixer
        if layer_type_of(config, index, "linear_attention") == "full_attention":
            factor = config.rope_parameters.get("partial_rotary_factor", 1.0)
            rope = get_rope(build, config, head_dim_of(config), partial_rotary_factor=factor)
            mixer = llama.make_attention(config, build, bias=config.attention_bias, rope=rope)
        else:
            mixer = make_mamba2(config, build)
        return _block(config, build, mixer, make_mlp(config, build, bias=config.mlp_bias))


def make_mamba2(config: Any, build: BuildContext, **options: Any) -> Mamba2Mixer:
    """By Bamba's settings, which Granite 4 and Falcon-H1 have too."""
    require(config, "hidden_act", "silu", "swish")
    usual = {"output_bias": config.mamba_proj_bias, "norm_eps": config.rms_norm_eps}
    return Mamba2Mixer(
        build.at("mamba"),
        config.hidden_size,
        num_heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        num_groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        conv_kernel=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
        input_bias=config.mamba_proj_bias,
        dt_limit=config.time_step_limit,
        **usual | options,
    )


def make_mlp(config: Any, build: BuildContext, **options: Any) -> MLP:
    sizes = config.hidden_size, config.intermediate_size
    return MLP(build.at("feed_forward"), *sizes, "swiglu", **options)


def _block(config: Any, build: BuildContext, mixer: Mixer, mlp: MLP | FusedMoE) -> MixerBlock:
    first, second = (
        _norm(config, build.at(one)) for one in ("input_layernorm", "pre_ff_layernorm")
    )
    return MixerBlock(first, mixer, second, mlp)


def _norm(config: Any, build: BuildContext) -> RMSNorm:
    return RMSNorm(build, config.hidden_size, config.rms_norm_eps)
