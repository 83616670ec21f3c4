"""SmolLM3."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require, sliding_window_of


class SmolLM3ForCausalLM(llama.LlamaForCausalLM):
    """Llama with some layers that have no RoPE."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        if config.layer_types[index] == "sliding_attention":
            require(config, "use_sliding_window", True)
        has_rope = config.no_rope_layers[index]  # despite its name, 0 means none
        attention = llama.make_attention(
            config,
            build,
            rope=get_rope(build, config, head_dim_of(config)) if has_rope else None,
            sliding_window=sliding_window_of(config, index),
            bias=config.attention_bias,
        )
        mlp = llama.make_mlp(config, build, bias=config.mlp_bias)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)
