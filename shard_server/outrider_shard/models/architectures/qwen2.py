"""Qwen2 and Qwen2.5, and the text model of their VL versions."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, sliding_window_of


class Qwen2ForCausalLM(llama.LlamaForCausalLM):
    """Llama with biases on queries, keys and values."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        rope = get_rope(
            build, config, head_dim_of(config), mrope_section=self.mrope_section(config)
        )
        window = sliding_window_of(config, index)
        attention = llama.make_attention(
            config, build, rope=rope, sliding_window=window, qkv_bias=True
        )
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))

    def mrope_section(self, config: Any) -> tuple[int, ...] | None:
        return None


class Qwen2VLTextModel(Qwen2ForCausalLM):
    """Qwen2 with multimodal RoPE."""

    def mrope_section(self, config: Any) -> tuple[int, ...]:
        return tuple(config.rope_parameters.get("mrope_section", (16, 24, 24)))
