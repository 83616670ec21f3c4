"""Qwen3, dense and MoE: Llama with an RMSNorm of each query head and key head."""

from typing import Any

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, TopKRouting
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require, sliding_window_of


class Qwen3ForCausalLM(llama.LlamaForCausalLM):
    """The dense models."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = make_attention(config, build, sliding_window=sliding_window_of(config, index))
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))


class Qwen3MoeForCausalLM(llama.LlamaForCausalLM):
    """Some layers, or all, have a mixture of experts."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = make_attention(config, build, sliding_window=config.sliding_window)
        mlp = make_feed_forward(config, index, build, renormalize=config.norm_topk_prob)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)


def make_feed_forward(
    config: Any, index: int, build: BuildContext, *, renormalize: bool, **options: Any
) -> MLP | FusedMoE:
    """Experts, but for the layers that the config keeps dense."""
    require(config, "hidden_act", "silu", "swish")
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return llama.make_mlp(config, build)
    return FusedMoE(
        build.at("mlp"),
        config.hidden_size,
        config.moe_intermediate_size,
        num_experts=config.num_experts,
        routing=TopKRouting(config.num_experts_per_tok, renormalize=renormalize),
        **options,
    )


def make_attention(config: Any, build: BuildContext, **options: Any) -> SelfAttention:
    head_dim, eps = head_dim_of(config), config.rms_norm_eps
    return llama.make_attention(
        config,
        build,
        bias=config.attention_bias,
        q_norm=RMSNorm(build.at("self_attn.q_norm"), head_dim, eps),
        k_norm=RMSNorm(build.at("self_attn.k_norm"), head_dim, eps),
        **options,
    )
