"""Phi-3 and Phi-4."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of


class Phi3ForCausalLM(llama.LlamaForCausalLM):
    """Mistral with projections that are stored fused, and perhaps with partial RoPE."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        factor = config.rope_parameters.get("partial_rotary_factor", 1.0)
        attention = llama.make_attention(
            config,
            build,
            rope=get_rope(build, config, head_dim_of(config), partial_rotary_factor=factor),
            sliding_window=config.sliding_window,
            qkv_names=("qkv_proj",) * 3,
        )
        mlp = llama.make_mlp(config, build, up_names=("gate_up_proj",) * 2)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)
