"""Mistral, Ministral and Mixtral: Llama with sliding windows, and with experts."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.models.architectures.llama import (
    LlamaDecoderLayer,
    LlamaForCausalLM,
    llama_attention,
    llama_mlp,
)
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import (
    require,
    sliding_window_of,
)


class MistralForCausalLM(LlamaForCausalLM):
    """Every layer has the sliding window, if there is one."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama_attention(config, build, sliding_window=config.sliding_window)
        return LlamaDecoderLayer(config, build, attention, llama_mlp(config, build))


class MinistralForCausalLM(LlamaForCausalLM):
    """Only some layers have the sliding window."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama_attention(config, build, sliding_window=sliding_window_of(config, index))
        return LlamaDecoderLayer(config, build, attention, llama_mlp(config, build))


class MixtralForCausalLM(LlamaForCausalLM):
    """Mistral with a mixture of experts in every layer."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        attention = llama_attention(config, build, sliding_window=config.sliding_window)
        experts = FusedMoE(
            build.at("block_sparse_moe"),
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            renormalize=True,
            expert_names=("w1", "w3", "w2"),
        )
        return LlamaDecoderLayer(config, build, attention, experts)
