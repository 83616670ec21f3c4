"""The compute stage of MoE: a grouped GEMM, whose programs each take one block of pairs.

The result is batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.quantized.activations import reorder
from outrider_kernels.gemm.quantized.dequant import quant_args
from outrider_kernels.gemm.quantized.weight_only import dequant_dot
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.gemm.skinny import weight_rows
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.moe import grouped_fp8
from outrider_kernels.moe.dispatch import ExpertBlocks, ExpertInputs, read_block
from outrider_kernels.moe.epilogues import activate
from outrider_kernels.moe.reference import Experts
from outrider_kernels.quantized import QuantizedWeight


class ExpertPlan(NamedTuple):
    """How the experts will run, which decides what dispatch must prepare."""

    block_m: int  # the most pairs in a block
    quantize_to: torch.dtype | None  # for W8A8, the dtype of the tokens' codes
    tiling: Tiling | None  # None for `grouped_fp8`


def plan_experts(
    pairs: int, itemsize: int, experts: Experts[Weight], fast_paths: FastPaths
) -> ExpertPlan:
    """Only the tiles depend on `pairs`, and every tiling sums in the same order."""
    up, down = experts.up, experts.down
    if FastPath.ROUNDED_INPUTS in fast_paths and itemsize == 2 and grouped_fp8.supports(up, down):
        return ExpertPlan(grouped_fp8.block_rows(pairs, len(up)), torch.float8_e4m3fn, None)
    is_plain = isinstance(up, Tensor) and isinstance(down, Tensor)
    large_smem = FastPath.SMALL_BATCHES in fast_paths
    tiling = _tiling(pairs // len(up), itemsize, large_smem=large_smem, is_plain=is_plain)
    return ExpertPlan(tiling.block_m, None, tiling)


def run_experts(
    inputs: ExpertInputs,
    blocks: ExpertBlocks,
    experts: Experts[Weight],
    plan: ExpertPlan,
    *,
    pdl: bool,
) -> Tensor:
    """down(activation(up(token))) for each pair: [pairs, hidden], in the pairs' unsorted order.

    The down bias and the experts' scales are left to `combine`.
    """
    y, pairs, tiling = inputs.x, len(blocks.order), plan.tiling
    if tiling is None:
        return grouped_fp8.run_experts(inputs, blocks, experts, plan.block_m, pdl=pdl)
    for stack, gated in ((experts.up, True), (experts.down, False)):
        if isinstance(stack, QuantizedWeight):
            weight, layout = stack.codes.view(torch.int16), quant_args(stack)
            layout["inputs_ptr"] = stack.order
            if stack.order is None:
                y = reorder(y, None, stack, 16 // stack.bits, pdl=pdl)
        else:
            weight, layout = stack, {}
        rows, y = y, y.new_empty(pairs, weight.shape[1] // (1 + gated))
        _grouped_gemm[(len(blocks.table) * triton.cdiv(weight.shape[1], tiling.block_n),)](
            *(rows, weight, y, blocks.order, blocks.table),
            *((inputs.weights, experts.up_bias, experts.activation) if gated else (None,) * 3),
            PAIRS_PER_ROW=pairs // len(rows),
            N=y.shape[1],
            K=rows.shape[1],
            GATED=gated,
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **layout,
            **launch_options(pdl),
        )
    return y


def _tiling(per_expert: int, itemsize: int, *, large_smem: bool, is_plain: bool) -> Tiling:
    if not large_smem or itemsize > 2:
        block_k = 128 // itemsize if is_plain else 64
        return Tiling(64, block_k, 4, 3, block_m=16 if per_expert < 8 else 64)
    if per_expert < (8 if is_plain else 12):
        return Tiling(64, 128, 4, 4, block_m=16)
    if not is_plain:  # with the same block_k, on which its order of summing depends
        return Tiling(128, 128, 4, 3, block_m=64 if per_expert < 56 else 128)
    return Tiling(128, 64, 4, 4) if per_expert < 64 else Tiling(256, 64, 8, 4, block_m=128)


@triton.jit
def _grouped_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    input_weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
    expert, first, count = read_block(blocks_ptr, m_block)
    if count == 0:
        return
    used = offs < count
    pairs = tl.load(order_ptr + first + offs, used, 0)

    rows = (pairs // PAIRS_PER_ROW).to(tl.int64)
    offs_n = expert.to(tl.int64) * WEIGHT_ROWS + weight_rows(block, N, GATED, BLOCK_N)
    if FORMAT is None:
        y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, K, BLOCK_K):
            columns = start + tl.arange(0, BLOCK_K)[None, :]
            x = tl.load(x_ptr + rows[:, None] * K + columns, used[:, None] & (columns < K), 0.0)
            weights = tl.load(weight_ptr + offs_n[:, None] * K + columns, columns < K, 0.0)
            y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    else:
        if table_ptr is not None:
            table_ptr += expert * 16
        if inputs_ptr is not None:
            inputs_ptr += expert * WIDTH
        y = dequant_dot(
            x_ptr + rows[None, :] * K, used[None, :], offs_n, 0, weight_ptr,
            scales_ptr, zeros_ptr, table_ptr, inputs_ptr, FORMAT, WIDTH, GROUP, 1, BLOCK_K,
        )  # fmt: skip
        if GROUP == WIDTH:
            y *= tl.load(scales_ptr + offs_n)[:, None]
        y = tl.trans(y)
    if input_weights_ptr is not None:
        y *= tl.load(input_weights_ptr + pairs)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n).to(tl.float32)[None, :]
    if GATED:
        gates, values = tl.split(tl.reshape(y, [BLOCK_M, BLOCK_N // 2, 2]))
        y = activate(gates, values, ACTIVATION)
    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    at = pairs.to(tl.int64)[:, None] * N + outputs
    tl.store(out_ptr + at, y, used[:, None] & (outputs < N))
