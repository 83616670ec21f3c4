"""W8A8 GEMM with per-channel scales. Tensor cores run INT8 and FP8 twice as fast as 16 bits."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.skinny import grouped_tile_ids, store_tile, swiglu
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
    """As `skinny.gemm`, for an `x` from `quantize_per_token`. Every tiling gives the same bits."""
    rows, outputs = out.shape
    halves = weight.outputs // outputs
    codes, box = weight.codes, [tiling.block_n // halves, tiling.block_k]
    if halves == 2:
        codes, box = codes.view(2, outputs, -1), [2, *box]
    _w8a8_gemm[(tiling.programs(rows, weight.outputs),)](
        TensorDescriptor.from_tensor(x, [tiling.block_m, tiling.block_k]),
        TensorDescriptor.from_tensor(codes, box),
        *(x_scales, weight.scales, bias, out, alpha, rows),
        WIDTH=weight.width,
        N=outputs,
        HALVES=halves,
        BLOCK_M=tiling.block_m,
        TILE_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _w8a8_gemm(
    x_tiles: tl.tensor_descriptor,
    code_tiles: tl.tensor_descriptor,
    x_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    N: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILE_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = TILE_N // HALVES
    m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), tl.cdiv(N, BLOCK_N))
    first_row, first_output = m_block * BLOCK_M, block * BLOCK_N
    offs = tl.arange(0, TILE_N)
    offs_n = tl.minimum(first_output + offs % BLOCK_N, N - 1).to(tl.int64)
    offs_n += offs // BLOCK_N * N
    scales = tl.load(scales_ptr + offs_n)
    pdl_wait(PDL)

    ACC: tl.constexpr = tl.int32 if x_tiles.dtype.is_int() else tl.float32
    y = tl.zeros([BLOCK_M, TILE_N], ACC)
    for start in range(0, WIDTH, BLOCK_K):
        codes = _load_weights(code_tiles, first_output, start, HALVES, TILE_N)
        y = tl.dot(x_tiles.load([first_row, start]), tl.trans(codes), y, out_dtype=ACC)
    y = y.to(tl.float32) * scales[None, :]
    rows = first_row + tl.arange(0, BLOCK_M)
    y *= tl.load(x_scales_ptr + rows, rows < row_count, 0.0)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n).to(tl.float32)[None, :]
    if HALVES == 2:
        gates, values = tl.split(tl.permute(tl.reshape(y, [BLOCK_M, 2, BLOCK_N]), 0, 2, 1))
        y = swiglu(gates, values)
    out_ptr += first_row.to(tl.int64) * N
    store_tile(y, block, out_ptr, alpha, row_count - first_row, N)


@triton.jit
def _load_weights(
    code_tiles: tl.tensor_descriptor,
    output: tl.tensor,
    column: tl.tensor,
    HALVES: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tl.tensor:
    """With two halves, the gates and then the values."""
    if HALVES == 2:
        codes = code_tiles.load([0, output, column])
        codes = tl.reshape(codes, [TILE_N, codes.shape[2]])
    else:
        codes = code_tiles.load([output, column])
    return codes
