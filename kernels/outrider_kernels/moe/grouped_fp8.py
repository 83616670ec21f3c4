"""MoE's grouped GEMMs in W8A8 on Hopper, for FP8 experts with block or per-channel scales.

The first GEMM's epilogue applies the activation and quantizes, with a scale for each token and
128 columns. A pair's bits depend neither on the tiling nor on the other pairs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.quantized.activations import scale_for
from outrider_kernels.gemm.quantized.scaled_dot import STEP, load_scales, scale_pointers, scaled_dot
from outrider_kernels.gemm.quantized.tilings import supports_w8a8
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.moe.dispatch import ExpertBlocks, ExpertInputs, read_block
from outrider_kernels.moe.epilogues import activate, relu2
from outrider_kernels.moe.reference import Activation, Experts
from outrider_kernels.quantized import GROUP_STEP, SCALE_BLOCK, QuantizedWeight

# By the rows of a block: the tilings of the first GEMM and of the second.
_TILINGS = {
    16: (Tiling(128, 128, 8, 6), Tiling(128, 128, 4, 3)),
    32: (Tiling(128, 128, 4, 3), Tiling(128, 128, 4, 3)),
    64: (Tiling(128, 128, 8, 4), Tiling(128, 128, 4, 3)),
}


def supports(up: Weight, down: Weight) -> bool:
    """Whether `run_experts` takes these stacks."""
    return all(
        isinstance(stack, QuantizedWeight)
        and stack.codes.dtype == torch.float8_e4m3fn
        and stack.order is None
        and stack.inputs % GROUP_STEP == 0
        and supports_w8a8(stack)
        for stack in (up, down)
    )


def block_rows(pairs: int, experts: int) -> int:
    """The most pairs that dispatch may put in one block."""
    per_expert = pairs / experts
    return 16 if per_expert <= 10 else 32 if per_expert <= 28 else 64


def run_experts(
    inputs: ExpertInputs,
    blocks: ExpertBlocks,
    experts: Experts[Weight],
    block_m: int,
    *,
    pdl: bool,
) -> Tensor:
    """As `grouped_gemm.run_experts`, for quantized inputs."""
    (x, codes, scales, weights), pairs = inputs, len(blocks.order)
    up, down = experts.up, experts.down
    assert isinstance(up, QuantizedWeight)
    assert isinstance(down, QuantizedWeight)
    assert codes is not None
    assert scales is not None
    inner = codes.new_empty(pairs, down.inputs)  # in sorted order
    # Padded, so that the last block can read its scales without a mask.
    inner_scales = scales.new_empty(pairs + block_m, triton.cdiv(down.inputs, SCALE_BLOCK))
    out = x.new_empty(pairs, down.outputs)
    first, second = (tiling._replace(block_m=block_m) for tiling in _TILINGS[block_m])
    epilogue = weights, experts.up_bias, experts.activation
    _launch(codes, scales, up, inner, inner_scales, blocks, first, pdl, epilogue)
    _launch(inner, inner_scales, down, out, None, blocks, second, pdl)
    return out


def _launch(
    x: Tensor,
    x_scales: Tensor,
    stack: QuantizedWeight,
    out: Tensor,
    out_scales: Tensor | None,
    blocks: ExpertBlocks,
    tiling: Tiling,
    pdl: bool,
    epilogue: tuple[Tensor | None, Tensor | None, Activation | None] = (None, None, None),
) -> None:
    outputs = stack.outputs // (2 if epilogue[2] and epilogue[2].is_gated else 1)
    _grouped_fp8_gemm[(len(blocks.table) * triton.cdiv(outputs, tiling.block_n),)](
        TensorDescriptor.from_tensor(stack.codes.flatten(0, 1), [tiling.block_n, SCALE_BLOCK]),
        *(stack.scales, x, x_scales, out, out_scales, blocks.order, blocks.table, *epilogue),
        PAIRS_PER_ROW=len(blocks.order) // len(x),
        K=stack.inputs,
        GROUP=stack.group,
        GROUPS=stack.scales.shape[-1],
        N=outputs,
        SCALE_ROWS=math.gcd(stack.scale_rows, outputs),
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit
def _grouped_fp8_gemm(
    code_tiles: tl.tensor_descriptor,
    scales_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    order_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    input_weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first GEMM, from tokens to sorted pairs, if it has `out_scales_ptr`; else the second."""
    IS_UP: tl.constexpr = out_scales_ptr is not None
    GATED: tl.constexpr = IS_UP and ACTIVATION.is_gated
    WEIGHT_ROWS: tl.constexpr = (2 if GATED else 1) * N
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (K + STEP - 1) // STEP
    m_block, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    pdl_wait(PDL)
    expert, start, count = read_block(blocks_ptr, m_block)
    if count == 0:
        return

    offs = tl.arange(0, BLOCK_M)
    used, positions = offs < count, start + offs
    pairs = tl.load(order_ptr + positions, used, 0)
    rows, out_rows = (pairs // PAIRS_PER_ROW, positions) if IS_UP else (positions, pairs)
    first, last = expert * WEIGHT_ROWS + block * BLOCK_N, (expert + 1) * WEIGHT_ROWS - 1
    scales_a_ptr = scale_pointers(scales_ptr, first, last, GROUPS, BLOCK_N, SCALE_ROWS)
    scales_a = load_scales(scales_a_ptr, 0, GROUP, GROUPS)
    if GATED:
        scales_b_ptr = scale_pointers(scales_ptr, first + N, last, GROUPS, BLOCK_N, SCALE_ROWS)
        scales_b = load_scales(scales_b_ptr, 0, GROUP, GROUPS)
    x_scales_ptr += rows[None, :] * (1 if IS_UP else STEPS)
    x_ptr += rows.to(tl.int64)[:, None] * K

    a = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    b = tl.zeros_like(a)
    for column in range(0, K, STEP):
        columns = column + tl.arange(0, STEP)[None, :]
        x = tl.load(x_ptr + columns, used[:, None] & (columns < K), 0.0)
        codes_a = code_tiles.load([first, column])
        next_a = load_scales(scales_a_ptr, column + STEP, GROUP, GROUPS)
        if GATED:
            codes_b = code_tiles.load([first + N, column])
            next_b = load_scales(scales_b_ptr, column + STEP, GROUP, GROUPS)
            a = scaled_dot(codes_a, x, scales_a, a)
            b = scaled_dot(codes_b, x, scales_b, b)
            scales_b = next_b
        elif IS_UP:
            a = scaled_dot(codes_a, x, scales_a, a)
        else:
            a = scaled_dot(codes_a, x, scales_a * tl.load(x_scales_ptr + column // STEP), a)
        scales_a = next_a

    outputs = block * BLOCK_N + tl.arange(0, BLOCK_N)
    if IS_UP:
        x_scales = tl.load(x_scales_ptr)
        if input_weights_ptr is not None:
            x_scales *= tl.load(input_weights_ptr + pairs)[None, :]
        a, b = a * x_scales, b * x_scales
        if bias_ptr is not None:
            bias_ptr += expert * WEIGHT_ROWS + tl.minimum(outputs, N - 1)[:, None]
            a += tl.load(bias_ptr).to(tl.float32)
            if GATED:
                b += tl.load(bias_ptr + N).to(tl.float32)
        a = tl.where(outputs[:, None] < N, activate(a, b, ACTIVATION) if GATED else relu2(a), 0.0)
        out_scales = scale_for(a, 448.0)
        tl.store(out_scales_ptr + out_rows * BLOCKS + block, out_scales, used)
        a *= (1 / out_scales)[None, :]
    at = out_rows.to(tl.int64)[:, None] * N + outputs[None, :]
    y = tl.trans(a.to(out_ptr.dtype.element_ty))
    tl.store(out_ptr + at, y, used[:, None] & (outputs[None, :] < N))
