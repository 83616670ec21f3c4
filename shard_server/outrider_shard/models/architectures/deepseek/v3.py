"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts with sigmoid scores."""

import math
from typing import Any

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, deepseek_moe
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import require


class DeepseekV3ForCausalLM(llama.LlamaForCausalLM):
    """Also R1 and Kimi K2. The first few layers have a dense MLP."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        attention = self.make_attention(config, index, build)
        mlp = self.make_mlp(config, index, build)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)

    def make_attention(self, config: Any, index: int, build: BuildContext) -> LatentAttention:
        return make_attention(config, build, interleaved=bool(config.rope_interleave))

    def make_mlp(self, config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
        if index < config.first_k_dense_replace:
            return llama.make_mlp(config, build)
        return deepseek_moe(config, build.at("mlp"))


class Glm4MoeLiteForCausalLM(DeepseekV3ForCausalLM):
    """GLM-4.7-Flash, whose config lists the dense layers."""

    def make_mlp(self, config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
        if config.mlp_layer_types[index] != "sparse":
            return llama.make_mlp(config, build)
        return deepseek_moe(config, build.at("mlp"))


def make_attention(
    config: Any,
    build: BuildContext,
    cls: type[LatentAttention] = LatentAttention,
    *,
    interleaved: bool = True,
    **options: Any,
) -> LatentAttention:
    """Latent attention of the config's sizes, with its RoPE unless `options` give `rope`."""
    require(config, "num_key_value_heads", config.num_attention_heads)
    if config.q_lora_rank is None and getattr(config, "attention_bias", False):
        raise UnsupportedError("config.json sets attention_bias without a q_lora_rank")
    if "rope" not in options:
        options["rope"] = get_rope(build, config, config.qk_rope_head_dim, interleaved=interleaved)
        options["scale"] = _softmax_scale(config)
    return cls(
        build.at("self_attn"),
        config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        bias=getattr(config, "attention_bias", False),
        **options,
    )


def _softmax_scale(config: Any) -> float:
    """YaRN's `mscale_all_dim` also scales the channels that are not rotated."""
    rope, mscale = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        mscale += 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
    return mscale**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
