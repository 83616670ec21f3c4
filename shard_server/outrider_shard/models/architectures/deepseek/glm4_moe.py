"""GLM-4.5 to 4.7: DeepSeek V3's experts, after grouped-query attention with a partial RoPE."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import deepseek_moe
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require


class Glm4MoeForCausalLM(llama.LlamaForCausalLM):
    """Its first layers are dense. The larger models norm each query head and key head."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        head_dim, eps = head_dim_of(config), config.rms_norm_eps
        rotated = config.rope_parameters.get("partial_rotary_factor", 1.0)
        norms: dict[str, Any] = {
            name: RMSNorm(build.at(f"self_attn.{name}"), head_dim, eps)
            for name in (("q_norm", "k_norm") if config.use_qk_norm else ())
        }
        rope = get_rope(build, config, head_dim, partial_rotary_factor=rotated)
        attention = llama.make_attention(
            config, build, qkv_bias=config.attention_bias, rope=rope, **norms
        )
        is_dense = index < config.first_k_dense_replace
        mlp = llama.make_mlp(config, build) if is_dense else deepseek_moe(config, build.at("mlp"))
        return llama.LlamaDecoderLayer(config, build, attention, mlp)
