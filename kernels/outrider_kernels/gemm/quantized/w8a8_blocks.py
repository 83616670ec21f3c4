"""W8A8 GEMM for weights with a scale for each block or group of columns, as block FP8 has."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.quantized.scaled_dot import STEP, load_scales, scale_pointers, scaled_dot
from outrider_kernels.gemm.skinny import grouped_tile_ids, store_tile, swiglu
from outrider_kernels.gemm.split_k import is_last_split, reduce_splits, split_k_args
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.quantized import QuantizedWeight


def gemm(
    x: Tensor,
    x_scales: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    alpha: float | None = None,
    pdl: bool = False,
) -> None:
    """As `w8a8.gemm`. Every tiling without `split_k` gives the same bits.

    A tile is one or two parts of 16 rows a warp. Two share the registers of a step's product.
    """
    rows, outputs = out.shape
    gated, part = weight.outputs > outputs, 16 * tiling.warps
    parts = 2 if gated else tiling.block_n // part
    split_k = tiling.split_k if parts == 1 else 1
    tiles = triton.cdiv(rows, tiling.block_m) * triton.cdiv(outputs, part * (1 if gated else parts))
    _w8a8_block_gemm[(tiles, split_k)](
        TensorDescriptor.from_tensor(x, [tiling.block_m, STEP.value]),
        TensorDescriptor.from_tensor(weight.codes, [part, STEP.value]),
        *(x_scales, weight.scales, bias, out, alpha, rows),
        **split_k_args(tiles, split_k, part * tiling.block_m, x.device),
        WIDTH=weight.width,
        GROUP=weight.group,
        N=outputs,
        GATED=gated,
        PARTS=parts,
        SCALE_ROWS=math.gcd(weight.scale_rows, outputs),
        BLOCK_M=tiling.block_m,
        BLOCK_N=part,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _w8a8_block_gemm(
    x_tiles: tl.tensor_descriptor,
    code_tiles: tl.tensor_descriptor,
    x_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = WIDTH // GROUP
    LAST: tl.constexpr = (2 if GATED else 1) * N - 1
    OUTPUTS: tl.constexpr = BLOCK_N if GATED else PARTS * BLOCK_N  # of a tile
    SPAN: tl.constexpr = WIDTH // SPLIT_K
    m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), tl.cdiv(N, OUTPUTS))
    first_row, first, begin = m_block * BLOCK_M, block * OUTPUTS, tl.program_id(1) * SPAN
    second = first + (N if GATED else BLOCK_N)
    scales_a_ptr = scale_pointers(scales_ptr, first, LAST, GROUPS, BLOCK_N, SCALE_ROWS)
    scales_b_ptr = scale_pointers(scales_ptr, second, LAST, GROUPS, BLOCK_N, SCALE_ROWS)
    scales_a = load_scales(scales_a_ptr, begin, GROUP, GROUPS)
    scales_b = load_scales(scales_b_ptr, begin, GROUP, GROUPS)
    pdl_wait(PDL)

    rows = first_row + tl.arange(0, BLOCK_M)
    a = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    b = tl.zeros_like(a)
    for offset in range(0, SPAN, STEP):
        start = begin + offset
        x, codes_a = x_tiles.load([first_row, start]), code_tiles.load([first, start])
        if PARTS == 2:
            codes_b = code_tiles.load([second, start])
        next_a = load_scales(scales_a_ptr, start + STEP, GROUP, GROUPS)
        next_b = load_scales(scales_b_ptr, start + STEP, GROUP, GROUPS)
        a = scaled_dot(codes_a, x, scales_a, a)
        if PARTS == 2:
            b = scaled_dot(codes_b, x, scales_b, b)
        scales_a, scales_b = next_a, next_b
    x_scales = tl.load(x_scales_ptr + rows, rows < row_count, 0.0)[None, :]
    if SPLIT_K > 1:
        tile = tl.program_id(0)
        if not is_last_split(a, tile, tl.program_id(1), partials_ptr, arrivals_ptr, SPLIT_K):
            return
        a = reduce_splits(a, tile, partials_ptr, arrivals_ptr, SPLIT_K)

    a, b = _finish(a, x_scales, bias_ptr, first, LAST), _finish(b, x_scales, bias_ptr, second, LAST)
    out_ptr += first_row.to(tl.int64) * N
    row_count -= first_row
    if GATED:
        store_tile(tl.trans(swiglu(a, b)), block, out_ptr, alpha, row_count, N)
    else:
        store_tile(tl.trans(a), PARTS * block, out_ptr, alpha, row_count, N)
        if PARTS == 2:
            store_tile(tl.trans(b), 2 * block + 1, out_ptr, alpha, row_count, N)


@triton.jit
def _finish(
    y: tl.tensor, x_scales: tl.tensor, bias_ptr: tl.tensor, first: tl.tensor, LAST: tl.constexpr
) -> tl.tensor:
    y *= x_scales
    if bias_ptr is not None:
        offs_n = tl.minimum(first + tl.arange(0, y.shape[0]), LAST)
        y += tl.load(bias_ptr + offs_n).to(tl.float32)[:, None]
    return y
