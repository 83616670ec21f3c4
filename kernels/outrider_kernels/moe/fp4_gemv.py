"""MoE for a few bfloat16 tokens with MXFP4 or NVFP4 experts: `gemv`'s two kernels on `fp4_rows`.

Each program finds its experts from the scores itself. Programs of different tokens that need the
same rows run at about the same time, so those come from memory once. Every sum has a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.gemm.fp4_layout import TILE_ROWS, PackedFp4
from outrider_kernels.gemm.quantized.fp4_rows import (
    MAX_WARPS,
    dot_rows,
    fp4_args,
    split_for,
    sum_threads,
    thread_ids,
    token_of,
)
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe.epilogues import activate, output_weight, relu2
from outrider_kernels.moe.reference import Experts, TopKRouting
from outrider_kernels.moe.routing import choose_experts, of_slot, router_args
from outrider_kernels.norm_rope.reference import RMSNormWeights

_MAX_TOKENS = 8
_MAX_SLOTS = 16
# Tuned on an H100, for gpt-oss.
_UP_WARPS = 2
_DOWN_WARPS = 4
_STEPS_AHEAD = 4


def suits(x: Tensor, routing: TopKRouting, experts: Experts[Weight]) -> bool:
    """It decodes an expert once for each pair, so few tokens may share one."""
    if not (isinstance(experts.up, PackedFp4) and isinstance(experts.down, PackedFp4)):
        return False
    tokens = triton.next_power_of_2(len(x))  # so that warm-up's sizes compile every variant
    count = len(experts.up) + routing.experts_elsewhere
    is_few = tokens <= _MAX_TOKENS and tokens * routing.top_k <= count
    return is_few and routing.slots <= _MAX_SLOTS and x.dtype == torch.bfloat16


def gemv_moe(
    residual: Tensor | None,
    x: Tensor,
    norm: RMSNormWeights | None,
    scores: Tensor,
    routing: TopKRouting,
    experts: Experts[Weight],
    *,
    pdl: bool,
) -> Tensor:
    """As `reference.fused_moe`, given the router's scores."""
    assert isinstance(experts.up, PackedFp4)
    assert isinstance(experts.down, PackedFp4)
    (tokens, hidden), width = x.shape, experts.down.inputs
    wide = x.new_empty(tokens * routing.slots, width)
    out = x.new_empty(x.shape) if residual is None else residual
    common = {
        **router_args(scores, routing, experts),
        **launch_options(pdl),
    }
    warps = split_for(hidden, _UP_WARPS)
    _fp4_gate_up_gemv[(len(wide), experts.up.outputs // (2 * TILE_ROWS))](
        *(x, *(norm or (None, 0.0)), wide, experts.up_bias, experts.activation),
        *(width, warps, _STEPS_AHEAD),
        **fp4_args(experts.up),
        **common,
        num_warps=warps,
    )
    teams = triton.next_power_of_2(triton.cdiv(routing.slots, 2))
    split = split_for(width, _DOWN_WARPS // teams, MAX_WARPS // teams)
    _fp4_down_gemv[(tokens, hidden // TILE_ROWS)](
        *(wide, out, experts.down_bias, experts.scales, residual is not None),
        *(hidden, teams * split, split, _STEPS_AHEAD),
        **fp4_args(experts.down),
        **common,
        num_warps=teams * split,
    )
    return out


@triton.jit
def _fp4_gate_up_gemv(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has 8 gates and their values, or without a gate 16 values, for one pair."""
    GATED: tl.constexpr = ACTIVATION.is_gated
    APART: tl.constexpr = N if GATED else 8  # the rows from the first half to the second
    pair, first = tl.program_id(0), (8 if GATED else 16) * tl.program_id(1)
    token, sources = pair // ROUTING.slots, (codes_ptr, scales_ptr)
    if PDL:
        # In this order, so that the next kernel starts only once the scores are written.
        gdc_wait()
        gdc_launch_dependents()
    ids, weights = choose_experts(scores_ptr, choice_ptr, token, STRIDE, HELD, ROUTING)
    expert = of_slot(ids, pair % ROUTING.slots)
    if ROUTING.experts_elsewhere > 0 and expert < 0:
        return
    row, outputs = expert * (2 if GATED else 1) * N + first, tl.arange(0, 8)[:, None]
    quads = thread_ids(WARPS)[1]
    rows, row_scales, biases = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for half in tl.static_range(2):
        rows += (row + half * APART + quads,)
        row_scales += (tl.load(row_scales_ptr + rows[half]),)
        biases += (0.0 if bias_ptr is None else tl.load(bias_ptr + row + half * APART + outputs),)
    # Waiting again costs nothing, and keeps the compiler from putting off the loads above.
    sums = dot_rows(sources, rows, x_ptr + token * K, norm_ptr, K, BLOCK, 2, WARPS, AHEAD, PDL)

    gates, values, squares = sum_threads(sums, row_scales, 1)
    factor = 0.5  # the token is there twice
    if norm_ptr is not None:
        factor *= tl.rsqrt(squares / (2 * K) + eps)
    if ROUTING.weighs_inputs:
        factor *= of_slot(weights, pair % ROUTING.slots)
    gates, values = gates * factor + biases[0], values * factor + biases[1]
    out_ptr += pair * N + first + outputs
    if GATED:
        tl.store(out_ptr, activate(gates, values, ACTIVATION))
    else:
        tl.store(out_ptr, relu2(gates))
        tl.store(out_ptr + APART, relu2(values))


@triton.jit
def _fp4_down_gemv(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    ADDS: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
    SPLIT: tl.constexpr,
    AHEAD: tl.constexpr,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has 8 outputs of one token, and each `SPLIT` warps have two of its slots.

    They multiply both slots' rows by both slots' inputs, and keep the products that match.
    """
    SLOTS: tl.constexpr = ROUTING.slots
    token, first, sources = tl.program_id(0), 8 * tl.program_id(1), (codes_ptr, scales_ptr)
    ids, weights = choose_experts(scores_ptr, choice_ptr, token, STRIDE, HELD, ROUTING)
    threads = tl.arange(0, 32 * WARPS)
    warps, quads = thread_ids(WARPS)
    even, outputs = warps // SPLIT * 2, first + quads
    own = even + threads % 4 // 2  # the slot whose columns of the result a thread has
    pair, counts = (of_slot(ids, even), of_slot(ids, even + 1)), own < SLOTS
    expert = of_slot(ids, own)
    if ROUTING.experts_elsewhere > 0:  # their slots read the first expert, and are left out
        pair = (tl.maximum(pair[0], 0), tl.maximum(pair[1], 0))
        expert, counts = tl.maximum(expert, 0), counts & (expert >= 0)
    rows = (pair[0] * N + outputs, pair[1] * N + outputs)
    weight = output_weight(of_slot(weights, own), expert, expert_scales_ptr, ROUTING)
    row_scale, bias = tl.load(row_scales_ptr + expert * N + outputs), 0.0
    if bias_ptr is not None:
        is_first = (warps % SPLIT == 0) & (threads % 2 == 0)
        bias = tl.load(bias_ptr + expert * N + outputs, is_first, 0.0)
    x_ptr += (token * SLOTS + tl.minimum(even + token_of(quads, 2), SLOTS - 1)) * K
    sums = dot_rows(sources, rows, x_ptr, None, K, BLOCK, 2, SPLIT, AHEAD, PDL)

    out_ptr += token * N + first + tl.arange(0, 8)
    residual = tl.load(out_ptr) if ADDS else 0.0
    y = tl.where(own == even, tl.sum(sums[0], 1), tl.sum(sums[1], 1)) * row_scale + bias
    y = tl.reshape(tl.where(counts, y * weight, 0.0), [WARPS, 8, 4])
    tl.store(out_ptr, tl.sum(tl.sum(y, 2), 0) + residual)
