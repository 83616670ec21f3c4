"""MiniMax M2: Mixtral with sigmoid routing, a partial RoPE, and norms of queries and keys."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout, TopKRouting
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rotary import get_rope
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of, require


class MiniMaxM2ForCausalLM(llama.LlamaForCausalLM):
    """Every layer has experts."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        head_dim, eps = head_dim_of(config), config.rms_norm_eps
        # Published configs have `rotary_dim`, which older versions of transformers pass over.
        rotary_dim = getattr(config, "rotary_dim", None) or head_dim
        rotated = config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / head_dim)
        # The norms span the whole projections, not each head.
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        attention = llama.make_attention(
            config,
            build,
            rope=get_rope(build, config, head_dim, partial_rotary_factor=rotated),
            q_norm=RMSNorm(build.at("self_attn.q_norm"), heads * head_dim, eps),
            k_norm=RMSNorm(build.at("self_attn.k_norm"), kv_heads * head_dim, eps),
        )
        experts = FusedMoE(
            build.at("block_sparse_moe"),
            config.hidden_size,
            config.intermediate_size,
            num_experts=config.num_local_experts,
            routing=TopKRouting(config.num_experts_per_tok, renormalize=True, scoring="sigmoid"),
            layout=MoELayout(
                projections=("w1", "w3", "w2"), correction_bias="e_score_correction_bias"
            ),
        )
        return llama.LlamaDecoderLayer(config, build, attention, experts)
