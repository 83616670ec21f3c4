"""Mistral, Ministral and Mixtral: Llama with sliding windows, and with experts."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout, TopKRouting
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import require, sliding_window_of


class MistralForCausalLM(llama.LlamaForCausalLM):
    """Every layer has the sliding window, if there is one."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama.make_attention(config, build, sliding_window=config.sliding_window)
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))


class MinistralForCausalLM(llama.LlamaForCausalLM):
    """Only some layers have the sliding window."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama.make_attention(
            config, build, sliding_window=sliding_window_of(config, index)
        )
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))


class MixtralForCausalLM(llama.LlamaForCausalLM):
    """Mistral with a mixture of experts in every layer."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        attention = llama.make_attention(config, build, sliding_window=config.sliding_window)
        experts = FusedMoE(
            build.at("block_sparse_moe"),
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_local_experts,
            routing=TopKRouting(config.num_experts_per_tok, renormalize=True),
            layout=MoELayout(projections=("w1", "w3", "w2")),
        )
        return llama.LlamaDecoderLayer(config, build, attention, experts)
