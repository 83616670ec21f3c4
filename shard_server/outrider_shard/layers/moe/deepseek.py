"""DeepSeek V3's MoE layer, which GLM and Kimi took over with the names of its settings."""

from typing import Any

from outrider_kernels.ops import TopKRouting
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe.checkpoint import MoELayout
from outrider_shard.layers.moe.layer import FusedMoE

DEEPSEEK_LAYOUT = MoELayout(correction_bias="gate.e_score_correction_bias", shared="shared_experts")


def deepseek_moe(
    config: Any,
    build: BuildContext,
    layout: MoELayout = DEEPSEEK_LAYOUT,
    num_experts: int | None = None,
) -> FusedMoE:
    """Sigmoid scores with a correction bias, grouped top-k, and ungated shared experts."""
    routing = TopKRouting(
        config.num_experts_per_tok,
        renormalize=bool(config.norm_topk_prob),
        scoring="sigmoid",
        gates_shared=False,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=float(config.routed_scaling_factor),
    )
    return FusedMoE(
        build,
        config.hidden_size,
        config.moe_intermediate_size,
        num_experts=num_experts or config.n_routed_experts,
        routing=routing,
        shared_intermediate_size=config.moe_intermediate_size * config.n_shared_experts or None,
        layout=layout,
    )
