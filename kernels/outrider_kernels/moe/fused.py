"""Fused MoE in Triton. No launch depends on the routing, so a CUDA graph can capture it.

A pair is a token and one of its experts. Pairs are sorted by expert, and each program of the
grouped GEMM takes one block of one expert's pairs. The result is batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.quantized.dequant import quant_args
from outrider_kernels.gemm.quantized.grouped import dequant_dot
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.gemm.skinny import swiglu, weight_rows
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.moe.reference import TopKRouting
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_BLOCK = 1024


def fused_moe(
    residual: Tensor,
    x: Tensor,
    norm: RMSNormWeights,
    scores: Tensor,
    routing: TopKRouting,
    up: Weight,
    down: Weight,
    *,
    large_smem: bool = False,
    pdl: bool = False,
) -> Tensor:
    """As `reference.fused_moe`. `large_smem` allows tiles that need Hopper's shared memory."""
    (tokens, width), experts, top_k = x.shape, len(up), routing.top_k
    pairs, block_experts = tokens * top_k, triton.next_power_of_2(experts)
    common = {"EXPERTS": experts, "BLOCK_EXPERTS": block_experts, **launch_options(pdl)}
    y, topk_weights = torch.empty_like(x), x.new_empty(pairs, dtype=torch.float32)
    topk_ids = x.new_empty(pairs, dtype=torch.int32)
    _route[(tokens,)](
        *(x, *norm, scores, y, topk_ids, topk_weights),
        *(*routing, width, triton.next_power_of_2(width)),
        **common,
    )

    is_plain = isinstance(up, Tensor) and isinstance(down, Tensor)
    tiling = _tiling(pairs // experts, x.itemsize, large_smem=large_smem, is_plain=is_plain)
    order, counts, m_blocks = None, None, pairs
    if tokens > 1:  # a single token's pairs need no sort: each is a block
        order, counts = torch.empty_like(topk_ids), topk_ids.new_empty(experts)
        m_blocks = min(pairs // tiling.block_m + experts, pairs)
        _sort_by_expert[(experts,)](topk_ids, pairs, order, counts, _BLOCK, **launch_options(pdl))
    for stack, gated in ((up, True), (down, False)):
        if isinstance(stack, QuantizedWeight):
            weight, layout = stack.codes.view(torch.int8), quant_args(stack)
            layout["inputs_ptr"] = stack.order
        else:
            weight, layout = stack, {}
        rows, y = y, y.new_empty(pairs, weight.shape[1] // (1 + gated))
        _grouped_gemm[(m_blocks * triton.cdiv(weight.shape[1], tiling.block_n),)](
            *(rows, weight, y, topk_ids, order, counts),
            PAIRS_PER_ROW=top_k if gated else 1,
            N=y.shape[1],
            K=rows.shape[1],
            GATED=gated,
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **layout,
            **common,
        )
    _combine[(tokens, triton.cdiv(width, _BLOCK))](
        y, topk_weights, residual, top_k, width, _BLOCK, **launch_options(pdl)
    )
    return residual


def _tiling(per_expert: int, itemsize: int, *, large_smem: bool, is_plain: bool) -> Tiling:
    if large_smem and itemsize == 2 and not is_plain and per_expert < 16:
        return Tiling(64, 128, 4, 4, block_m=16)
    if not (large_smem and is_plain) or itemsize > 2:
        return Tiling(64, 128 // itemsize, 4, 3, block_m=16 if per_expert < 8 else 64)
    if per_expert < 8:
        return Tiling(64, 128, 4, 4, block_m=16)
    return Tiling(128, 64, 4, 4) if per_expert < 64 else Tiling(256, 64, 8, 4, block_m=128)


@triton.jit
def _route(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    scores_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Top-k softmax. It also norms the token, which saves a launch."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    norm_weight = tl.load(norm_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    pdl_wait(PDL)
    x = tl.load(x_ptr + token * WIDTH + columns, columns < WIDTH, 0.0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    scores = tl.load(scores_ptr + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    tl.store(
        normed_ptr + token * WIDTH + columns, normed(x, norm_weight, eps, WIDTH), columns < WIDTH
    )

    scores = tl.where(scores == scores, scores.to(tl.float32), float("-inf"))
    others, this = scores[None, :], scores[:, None]
    ahead = (others > this) | ((others == this) & (experts[None, :] < experts[:, None]))
    ranks = tl.sum(ahead.to(tl.int32), 1)
    weights = tl.exp(scores - tl.max(scores))
    if RENORMALIZE:
        weights = tl.where(ranks < TOP_K, weights, 0.0)
    tl.store(topk_ids_ptr + token * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(topk_weights_ptr + token * TOP_K + ranks, weights / tl.sum(weights), ranks < TOP_K)


@triton.jit(do_not_specialize=["pair_count"])
def _sort_by_expert(
    topk_ids_ptr: tl.tensor,
    pair_count: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        earlier += (tl.load(topk_ids_ptr + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    order_ptr += tl.sum(earlier)
    count = 0
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_match = tl.load(topk_ids_ptr + pairs, pairs < pair_count, -1) == expert
        tl.store(order_ptr + count + tl.cumsum(is_match.to(tl.int32), 0) - 1, pairs, is_match)
        count += tl.sum(is_match.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit
def _grouped_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    topk_ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    PDL: tl.constexpr,
    scales_ptr: tl.tensor = None,
    zeros_ptr: tl.tensor = None,
    table_ptr: tl.tensor = None,
    inputs_ptr: tl.tensor = None,
    FORMAT: tl.constexpr = None,
    WIDTH: tl.constexpr = None,
    GROUP: tl.constexpr = None,
) -> None:
    WEIGHT_ROWS: tl.constexpr = (2 if GATED else 1) * N
    BLOCKS: tl.constexpr = (WEIGHT_ROWS + BLOCK_N - 1) // BLOCK_N
    m_block, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    offs = tl.arange(0, BLOCK_M)
    pdl_wait(PDL)
    if order_ptr is None:
        expert, pairs, used = tl.load(topk_ids_ptr + m_block), m_block + 0 * offs, offs == 0
    else:
        experts = tl.arange(0, BLOCK_EXPERTS)
        counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
        m_blocks = tl.cdiv(counts, BLOCK_M)
        is_before = tl.cumsum(m_blocks, 0) <= m_block
        expert = tl.sum(is_before.to(tl.int32))
        if expert >= EXPERTS:
            return
        offs += (m_block - tl.sum(tl.where(is_before, m_blocks, 0))) * BLOCK_M
        used = offs < tl.load(counts_ptr + expert)
        pairs = tl.load(order_ptr + tl.sum(tl.where(is_before, counts, 0)) + offs, used, 0)

    rows = (pairs // PAIRS_PER_ROW).to(tl.int64)[:, None]
    offs_n = expert.to(tl.int64) * WEIGHT_ROWS + weight_rows(block, N, GATED, BLOCK_N)
    if FORMAT is None:
        y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            columns = start + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptr + rows * K + columns, used[:, None] & (columns < K), 0.0)
            weights = tl.load(weight_ptr + offs_n[:, None] * K + columns, columns < K, 0.0)
            y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    else:
        y = dequant_dot(
            x_ptr + rows * K, used[:, None], offs_n, expert, weight_ptr,
            scales_ptr, zeros_ptr, table_ptr, inputs_ptr, FORMAT, WIDTH, GROUP, K, BLOCK_K,
        )  # fmt: skip
    if GATED:
        gates, values = tl.split(tl.reshape(y, [BLOCK_M, BLOCK_N // 2, 2]))
        y = swiglu(gates, values)
    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    at = pairs.to(tl.int64)[:, None] * N + outputs
    tl.store(out_ptr + at, y, used[:, None] & (outputs < N))


@triton.jit
def _combine(
    y_ptr: tl.tensor,
    topk_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out_ptr + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    for index in tl.static_range(TOP_K):
        pair = token * TOP_K + index
        y = tl.load(y_ptr + pair * WIDTH + columns, columns < WIDTH, 0.0)
        total += y.to(tl.float32) * tl.load(topk_weights_ptr + pair)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)
