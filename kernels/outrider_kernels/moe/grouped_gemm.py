"""The compute stage of MoE: a grouped GEMM, whose programs each take one block of pairs.

A block with few pairs takes a narrower tile within the same kernel. The result is batch-invariant.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.gemm.quantized.activations import reorder
from outrider_kernels.gemm.quantized.dequant import quant_args
from outrider_kernels.gemm.quantized.fp4_dot import fp4_args, fp4_dot
from outrider_kernels.gemm.quantized.weight_only import dequant_dot
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.gemm.transposed import load_tokens, split_gated, tile_rows
from outrider_kernels.moe import grouped_fp8
from outrider_kernels.moe.dispatch import ExpertBlocks, ExpertInputs, read_block
from outrider_kernels.moe.epilogues import activate, relu2
from outrider_kernels.moe.grouped_tilings import ExpertPlan, GroupedTiling
from outrider_kernels.moe.reference import Activation, Experts
from outrider_kernels.quantized import QuantizedWeight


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
    if plan.tilings is None:
        return grouped_fp8.run_experts(inputs, blocks, experts, plan.block_m, pdl=pdl)
    (first, second), epilogue = plan.tilings, (inputs.weights, experts.up_bias, experts.activation)
    inner = grouped_gemm(inputs.x, experts.up, blocks, plan.block_m, first, epilogue, pdl=pdl)
    return grouped_gemm(inner, experts.down, blocks, plan.block_m, second, None, pdl=pdl)


def grouped_gemm(
    x: Tensor,
    stack: Weight,
    blocks: ExpertBlocks,
    block_m: int,
    tiling: GroupedTiling,
    epilogue: tuple[Tensor | None, Tensor | None, Activation] | None,
    *,
    pdl: bool,
) -> Tensor:
    """With an `epilogue`, from tokens to sorted pairs; without, from those to unsorted pairs."""
    pairs, gated = len(blocks.order), epilogue is not None and epilogue[2].is_gated
    layout: dict[str, Any] = {}
    if isinstance(stack, Tensor):
        weight, rows = stack, stack.shape[1]
    elif isinstance(stack, PackedFp4):
        weight, rows, layout = stack.codes, stack.outputs, fp4_args(stack, gated=gated)
    else:
        assert isinstance(stack, QuantizedWeight)
        weight, rows, layout = stack.codes.view(torch.int16), stack.outputs, quant_args(stack)
        layout["inputs_ptr"] = stack.order
        if stack.order is None:
            x = reorder(x, None, stack, 16 // stack.bits, pdl=pdl)
    out = x.new_empty(pairs, rows // (1 + gated))
    _grouped_gemm[(len(blocks.table) * triton.cdiv(rows, tiling.block_n),)](
        *(x, weight, out, blocks.order, blocks.table, *(epilogue or (None,) * 3)),
        PAIRS_PER_ROW=pairs // len(x),
        N=out.shape[1],
        K=x.shape[1],
        BLOCK_M=block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        LEVELS=tiling.levels,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers,
        **layout,
        **launch_options(pdl),
    )
    return out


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LEVELS: tl.constexpr,
    PDL: tl.constexpr,
    scales_ptr: tl.tensor = None,
    row_scales_ptr: tl.tensor = None,
    zeros_ptr: tl.tensor = None,
    table_ptr: tl.tensor = None,
    inputs_ptr: tl.tensor = None,
    FORMAT: tl.constexpr = None,
    WIDTH: tl.constexpr = None,
    GROUP: tl.constexpr = None,
) -> None:
    IS_UP: tl.constexpr = ACTIVATION is not None
    GATED: tl.constexpr = IS_UP and ACTIVATION.is_gated
    WEIGHT_ROWS: tl.constexpr = (2 if GATED else 1) * N
    BLOCKS: tl.constexpr = (WEIGHT_ROWS + BLOCK_N - 1) // BLOCK_N
    m_block, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    pdl_wait(PDL)
    expert, first, count = read_block(blocks_ptr, m_block)
    if count == 0:
        return
    if table_ptr is not None:
        table_ptr += expert * 16
    if inputs_ptr is not None:
        inputs_ptr += expert * WIDTH
    if WIDTH is not None and GROUP == WIDTH:
        row_scales_ptr = scales_ptr

    for level in tl.static_range(LEVELS):
        if (count <= BLOCK_M >> level) & (count > (level < LEVELS - 1) * (BLOCK_M >> level + 1)):
            offs = tl.arange(0, BLOCK_M >> level)
            used, positions = offs < count, first + offs
            pairs = tl.load(order_ptr + positions, used, 0)
            rows, out_rows = (pairs // PAIRS_PER_ROW, positions) if IS_UP else (positions, pairs)
            rows_ptr = x_ptr + rows.to(tl.int64) * K
            offs_n = expert.to(tl.int64) * WEIGHT_ROWS + tile_rows(block, N, GATED, BLOCK_N)
            if row_scales_ptr is not None:
                row_scales = tl.load(row_scales_ptr + offs_n)
            if bias_ptr is not None:
                bias = tl.load(bias_ptr + offs_n)
            tokens = rows_ptr[:, None], used[:, None]

            y = tl.zeros([BLOCK_N, BLOCK_M >> level], tl.float32)
            if FORMAT is None:
                y = _plain_dot(y, tokens, weight_ptr + offs_n[:, None] * K, K, BLOCK_K)
            elif WIDTH is None:
                y = fp4_dot(
                    y, tokens, expert * ((WEIGHT_ROWS + 7) // 8), block, 0, weight_ptr, scales_ptr,
                    FORMAT, N, K, GATED, 1, BLOCK_K,
                )  # fmt: skip
            else:
                y = dequant_dot(
                    rows_ptr[None, :], used[None, :], offs_n, 0, weight_ptr,
                    scales_ptr, zeros_ptr, table_ptr, inputs_ptr, FORMAT, WIDTH, GROUP, 1, BLOCK_K,
                )  # fmt: skip

            if row_scales_ptr is not None:
                y *= row_scales[:, None]
            if input_weights_ptr is not None:
                y *= tl.load(input_weights_ptr + pairs)[None, :]
            if bias_ptr is not None:
                y += bias.to(tl.float32)[:, None]
            if GATED:
                gates, values = split_gated(y)
                y = activate(gates, values, ACTIVATION)
            elif IS_UP:
                y = relu2(y)
            outputs = block * y.shape[0] + tl.arange(0, y.shape[0])[None, :]
            at = out_rows.to(tl.int64)[:, None] * N + outputs
            y = tl.trans(y.to(out_ptr.dtype.element_ty))
            tl.store(out_ptr + at, y, used[:, None] & (outputs < N))


@triton.jit
def _plain_dot(
    y: tl.tensor, tokens: tl.tuple, rows_ptr: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Adds to `y` the weight's rows at `rows_ptr` times the `tokens`."""
    WHOLE: tl.constexpr = K % BLOCK_K == 0
    columns = tl.arange(0, BLOCK_K)[None, :]
    for start in range(0, K, BLOCK_K):
        x = load_tokens(tokens, start, K, BLOCK_K, WHOLE)
        tile = tl.load(rows_ptr + columns + start, (columns < K - start) | WHOLE, 0.0)
        y = tl.dot(tile, x, y, input_precision="ieee")
    return y
