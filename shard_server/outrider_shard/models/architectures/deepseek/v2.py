"""DeepSeek V2: as V3, but its router takes a softmax and has no correction bias."""

from typing import Any

from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout, TopKRouting
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.deepseek import v3
from outrider_shard.models.config_checks import require


class DeepseekV2ForCausalLM(v3.DeepseekV3ForCausalLM):
    """V2, V2-Lite, V2.5 and Coder-V2."""

    def make_attention(self, config: Any, index: int, build: BuildContext) -> LatentAttention:
        return v3.make_attention(config, build)

    def make_mlp(self, config: Any, index: int, build: BuildContext) -> MLP | FusedMoE:
        require(config, "mlp_bias", False)
        if index < config.first_k_dense_replace:
            return llama.make_mlp(config, build)
        require(config, "topk_method", "greedy", "group_limited_greedy")
        groups, top_groups = config.n_group, config.topk_group
        if config.topk_method == "greedy":
            groups = top_groups = 1
        routing = TopKRouting(
            config.num_experts_per_tok,
            renormalize=False,
            gates_shared=False,
            groups=groups,
            top_groups=top_groups,
            scale=float(config.routed_scaling_factor),
        )
        return FusedMoE(
            build.at("mlp"),
            config.hidden_size,
            config.moe_intermediate_size,
            num_experts=config.n_routed_experts,
            routing=routing,
            shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts or None,
            layout=MoELayout(shared="shared_experts"),
        )
