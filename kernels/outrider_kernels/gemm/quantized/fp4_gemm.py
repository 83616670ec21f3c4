"""Dense GEMM on MXFP4 and NVFP4 weights with 16-bit inputs (W4A16), for any number of rows."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.gemm.quantized.fp4_dot import fp4_args, fp4_dot
from outrider_kernels.gemm.skinny import grouped_tile_ids, store_tile, swiglu
from outrider_kernels.gemm.split_k import is_last_split, reduce_splits, split_k_args
from outrider_kernels.gemm.tilings import WAVE_PROGRAMS, Tiling
from outrider_kernels.gemm.transposed import split_gated, tile_rows

_WIDE = 16384  # outputs
_MANY_ROWS = 1024  # so that warm-up covers them all, tilings change only up to this


def tiling_for(
    rows: int, itemsize: int, weight: PackedFp4, fast_paths: FastPaths, *, invariant: bool
) -> Tiling:
    """Every tiling without `split_k` gives the same bits."""
    rows = rows if rows <= _MANY_ROWS else 8 * _MANY_ROWS
    if FastPath.SMALL_BATCHES not in fast_paths or itemsize > 2:
        tiling = Tiling(64, 64, 4, 3, block_m=16 if rows <= 16 else 64)  # fits every card
    elif rows <= 16 and weight.outputs <= _WIDE:
        tiling = Tiling(64, 256, 4, 4, block_m=16)
    elif rows <= 32:
        tiling = Tiling(64, 128, 4, 5, block_m=16 if rows <= 16 else 32)
    elif rows <= 64:
        tiling = Tiling(128 if weight.outputs > _WIDE else 64, 128, 4, 4, use_tma=True)
    else:
        tiling = Tiling(128, 64, 4, 5, block_m=128, use_tma=True)
        if tiling.programs(rows, weight.outputs) <= WAVE_PROGRAMS:
            tiling = Tiling(64, 128, 4, 3, block_m=128, use_tma=True)
    headroom = WAVE_PROGRAMS * (3 if rows <= 32 else 2) // tiling.programs(rows, weight.outputs)
    most = 1 if invariant else min(headroom, weight.width // 512)
    return tiling._replace(split_k=next((count for count in (4, 2) if count <= most), 1))


def gemm(
    x: Tensor,
    weight: PackedFp4,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    alpha: float | None = None,
    pdl: bool = False,
) -> None:
    """As `skinny.gemm`."""
    tiles = tiling.programs(len(x), weight.outputs) // tiling.split_k
    gated, box = weight.outputs > out.shape[1], [tiling.block_m, tiling.block_k]
    _fp4_gemm[(tiles, tiling.split_k)](
        TensorDescriptor.from_tensor(x, box) if tiling.use_tma else x,
        *(weight.codes, bias, out, alpha, len(x)),
        **split_k_args(tiles, tiling.split_k, tiling.block_n * tiling.block_m, x.device),
        **fp4_args(weight, gated=gated),
        N=out.shape[1],
        K=x.shape[1],
        GATED=gated,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _fp4_gemm(
    x: tl.tensor,
    words_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
    FORMAT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x` is a pointer or a TMA descriptor."""
    blocks = ((2 if GATED else 1) * N + BLOCK_N - 1) // BLOCK_N
    m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), blocks)
    tile, first_row = tl.program_id(0), m_block * BLOCK_M
    split = tl.program_id(1) if SPLIT_K > 1 else 0
    if isinstance(x, tl.tensor):
        rows = first_row + tl.arange(0, BLOCK_M)[:, None]
        tokens = x + rows.to(tl.int64) * K, rows < row_count
    else:
        tokens = x, first_row
    offs_n = tile_rows(block, N, GATED, BLOCK_N)
    row_scales = tl.load(row_scales_ptr + offs_n)
    pdl_wait(PDL)

    y = fp4_dot(
        tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tokens, 0, block, split, words_ptr, scales_ptr,
        FORMAT, N, K, GATED, SPLIT_K, BLOCK_K,
    )  # fmt: skip
    if SPLIT_K > 1:
        if not is_last_split(y, tile, split, partials_ptr, arrivals_ptr, SPLIT_K):
            return
        y = reduce_splits(y, tile, partials_ptr, arrivals_ptr, SPLIT_K)
    y *= row_scales[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n).to(tl.float32)[:, None]
    if GATED:
        gates, values = split_gated(y)
        y = swiglu(gates, values)
    out_ptr += first_row.to(tl.int64) * N
    store_tile(tl.trans(y), block, out_ptr, alpha, row_count - first_row, N)
