"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from typing import Any

from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.moe import Activation, FusedMoE, MoELayout, TopKRouting
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import sliding_window_of


class GptOssForCausalLM(llama.LlamaForCausalLM):
    """Every layer has experts, and every other one a sliding window."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        window = sliding_window_of(config, index)
        attention = llama.make_attention(
            config, build, sliding_window=window, bias=config.attention_bias, sinks=True
        )
        # Older versions of transformers have these as constants.
        alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        check_positive(swiglu_limit=limit)
        experts = FusedMoE(
            build.at("mlp"),
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_local_experts,
            routing=TopKRouting(config.num_experts_per_tok, renormalize=True),
            activation=Activation("clamped_swiglu", float(alpha), float(limit)),
            bias=True,
            layout=MoELayout(router="router", transposed=True, interleaved=True),
        )
        return llama.LlamaDecoderLayer(config, build, attention, experts)
