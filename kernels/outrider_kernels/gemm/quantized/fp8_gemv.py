"""GEMV on FP8 weights for one token, on cards that convert FP8 in hardware.

A program's rows share their block scales, so a thread loads one scale for all of them.
"""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.skinny import store_tile, swiglu
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight


def gemm(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    alpha: float | None = None,
    pdl: bool = False,
) -> None:
    """As `gemv.gemm`, for a weight with `scale_rows`."""
    halves = weight.outputs // out.shape[1]
    _fp8_gemv[(weight.outputs // tiling.block_n,)](
        *(x, weight.codes, weight.scales, bias, out, alpha, *(norm or (None, 0.0))),
        WIDTH=weight.width,
        GROUP=weight.group,
        N=out.shape[1],
        K=x.shape[1],
        HALVES=halves,
        SCALE_ROWS=weight.scale_rows,
        BLOCK_N=tiling.block_n // halves,
        BLOCK_K=tiling.block_k,
        PREFETCH=tiling.stages,
        num_warps=tiling.warps,
        num_stages=1,
        **launch_options(pdl),
    )


@triton.jit
def _fp8_gemv(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HALVES: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A thread takes 8 columns of every row at each step. The loop is unrolled."""
    STEPS: tl.constexpr = (WIDTH + BLOCK_K - 1) // BLOCK_K
    GROUPS: tl.constexpr = WIDTH // GROUP
    first = tl.program_id(0).to(tl.int64) * BLOCK_N
    scales_ptr += first // SCALE_ROWS * SCALE_ROWS * GROUPS
    sources = (codes_ptr + first * WIDTH, scales_ptr, norm_ptr)
    loaded = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(min(PREFETCH, STEPS)):
        loaded += (_load(sources, step * BLOCK_K, WIDTH, GROUP, N, K, HALVES, BLOCK_N, BLOCK_K),)
    pdl_wait(PDL)

    gates = tl.zeros([BLOCK_N, BLOCK_K // 8], tl.float32)
    values, squares = tl.zeros_like(gates), tl.zeros([1, BLOCK_K // 8], tl.float32)
    for step in tl.static_range(STEPS):
        if step + PREFETCH < STEPS:
            loaded += (
                _load(
                    sources,
                    (step + PREFETCH) * BLOCK_K,
                    WIDTH,
                    GROUP,
                    N,
                    K,
                    HALVES,
                    BLOCK_N,
                    BLOCK_K,
                ),
            )
        halves, norm_weight = loaded[step]
        columns = _columns(step * BLOCK_K, BLOCK_K)
        x = tl.load(x_ptr + columns, columns < K, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += _thread_sums(x * x)
            x *= norm_weight.to(tl.float32)
        gates += _thread_sums(halves[0][0].to(tl.float32) * x) * halves[0][1]
        if HALVES == 2:
            values += _thread_sums(halves[1][0].to(tl.float32) * x) * halves[1][1]
    factor = 1.0 if norm_ptr is None else tl.rsqrt(tl.sum(squares, 1) / K + eps)
    y = tl.sum(gates, 1) * factor
    offs_n = first + tl.arange(0, BLOCK_N)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n).to(tl.float32)
    if HALVES == 2:
        up = tl.sum(values, 1) * factor
        if bias_ptr is not None:
            up += tl.load(bias_ptr + N + offs_n).to(tl.float32)
        y = swiglu(y, up)
    store_tile(y[None, :], tl.program_id(0), out_ptr, alpha, 1, N)


@triton.jit
def _load(
    sources: tl.tuple,
    START: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """A step's codes and scales for each half, and its part of the norm's weight."""
    codes_ptr, scales_ptr, norm_ptr = sources[0], sources[1], sources[2]
    GROUPS: tl.constexpr = WIDTH // GROUP
    columns = _columns(START, BLOCK_K)
    offs = tl.arange(0, BLOCK_N)[:, None] * WIDTH + columns
    groups = tl.minimum((START + 8 * tl.arange(0, BLOCK_K // 8)) // GROUP, GROUPS - 1)[None, :]
    halves = ()  # type: tuple[tl.tensor, ...]
    for half in tl.static_range(HALVES):
        at = tl.max_contiguous(codes_ptr + half * N * WIDTH + offs, [1, 8])
        codes = tl.load(at, columns < WIDTH, 0.0, eviction_policy="evict_first")
        halves += ((codes, tl.load(scales_ptr + half * N * GROUPS + groups)),)
    norm_weight = 1.0
    if norm_ptr is not None:
        norm_weight = tl.load(norm_ptr + columns, columns < K, 0.0)
    return halves, norm_weight


@triton.jit
def _columns(START: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    return START + tl.arange(0, BLOCK_K)[None, :]


@triton.jit
def _thread_sums(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(products, [products.shape[0], products.shape[1] // 8, 8]), 2)
