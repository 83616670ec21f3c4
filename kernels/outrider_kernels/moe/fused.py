"""Fused MoE in Triton: route, dispatch, compute and combine, each in a module of its own.

No launch depends on the routing, so a CUDA graph can capture it.
"""

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe import fp4_gemv, gemv
from outrider_kernels.moe.combine import combine
from outrider_kernels.moe.dispatch import prepare_inputs, sort_by_expert
from outrider_kernels.moe.grouped_gemm import run_experts
from outrider_kernels.moe.grouped_tilings import plan_experts
from outrider_kernels.moe.reference import Experts, Router, TopKRouting
from outrider_kernels.moe.routing import route
from outrider_kernels.norm_rope.fused import rms_norm
from outrider_kernels.norm_rope.reference import RMSNormWeights

_MAX_FUSED_NORM_TOKENS = 4  # past them the router needs a norm kernel, whose result the GEMVs share


def fused_moe(
    residual: Tensor | None,
    x: Tensor,
    norm: RMSNormWeights | None,
    router: Router,
    routing: TopKRouting,
    experts: Experts[Weight],
    fast_paths: FastPaths,
    *,
    invariant: bool,
) -> Tensor:
    """As `reference.fused_moe`."""
    pdl, pairs = FastPath.DEPENDENT_LAUNCH in fast_paths, len(x) * routing.slots
    is_fp4 = fp4_gemv.suits(x, routing, experts)
    has_gemv = is_fp4 or gemv.suits(x, routing, experts)
    if has_gemv and FastPath.FEW_ROWS in fast_paths and not invariant:
        if norm is not None and len(x) > _MAX_FUSED_NORM_TOKENS:
            x, norm = rms_norm(x, norm, pdl=pdl), None
        scores = router(x, norm)
        if is_fp4:
            return fp4_gemv.gemv_moe(residual, x, norm, scores, routing, experts, pdl=pdl)
        tiling = gemv.tiling_for(len(x), experts.up)
        return gemv.gemv_moe(residual, x, norm, scores, routing, experts, tiling, pdl=pdl)
    pairs = pairs * len(experts.up) // (len(experts.up) + routing.experts_elsewhere)  # on average
    plan = plan_experts(pairs, x.itemsize, experts, fast_paths)
    counts = x.new_empty(len(experts.up), dtype=torch.int32)
    inputs = prepare_inputs(x, norm, plan.quantize_to, counts, pdl=pdl)
    routes = route(router(inputs.x, None), routing, experts, counts, pdl=pdl)
    if routing.weighs_inputs:
        inputs = inputs._replace(weights=routes.weights)
    blocks = sort_by_expert(routes, plan.block_m, pdl=pdl)
    y = run_experts(inputs, blocks, experts, plan, pdl=pdl)
    return combine(y, routes, routing, experts, residual, pdl=pdl)
