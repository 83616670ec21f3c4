"""Qwen2 and Qwen2.5, dense and MoE, and the text model of their VL versions."""

from typing import Any

from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, TopKRouting
from outrider_shard.layers.mrope import sectioned_mrope
from outrider_shard.layers.rotary import RotaryEmbedding, get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require, sliding_window_of


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    """Llama with biases on queries, keys and values."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        rope, window = self.make_rope(config, build), sliding_window_of(config, index)
        attention = llama.make_attention(
            config, build, rope=rope, sliding_window=window, qkv_bias=True
        )
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))

    def make_rope(self, config: Any, build: BuildContext) -> RotaryEmbedding:
        return get_rope(build, config, head_dim_of(config))


class Qwen2VLTextModel(Qwen2ForCausalLM):
    """Qwen2 with multimodal RoPE."""

    def make_rope(self, config: Any, build: BuildContext) -> RotaryEmbedding:
        return sectioned_mrope(build, config, head_dim_of(config), (16, 24, 24))


class Qwen2MoeForCausalLM(llama.LlamaForCausalLM):
    """Qwen1.5-MoE and Qwen2-57B-A14B."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        window = sliding_window_of(config, index)
        attention = llama.make_attention(
            config, build, sliding_window=window, qkv_bias=config.qkv_bias
        )
        mlp = make_feed_forward(config, index, build)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)


def make_feed_forward(config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
    """Experts, but for the layers that the config keeps dense."""
    is_skipped = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    if is_skipped or config.num_experts == 0:
        return llama.make_mlp(config, build)
    return make_experts(config, build, renormalize=config.norm_topk_prob)


def make_experts(config: Any, build: BuildContext, *, renormalize: bool) -> FusedMoE:
    """Routed experts, and a shared one with a sigmoid gate unless its size is 0."""
    require(config, "hidden_act", "silu", "swish")
    return FusedMoE(
        build.at("mlp"),
        config.hidden_size,
        config.moe_intermediate_size,
        num_experts=config.num_experts,
        routing=TopKRouting(config.num_experts_per_tok, renormalize=renormalize),
        shared_intermediate_size=config.shared_expert_intermediate_size or None,
    )
