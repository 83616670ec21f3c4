"""GEMV on quantized weights, for one token. A thread takes one word of each of several rows.

The loop is unrolled, so that addresses are constants and several steps' loads are in flight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.quantized.dequant import lookup, quant_args
from outrider_kernels.gemm.skinny import epilogue
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_SMALL = tl.constexpr(2.0**-60)  # the sums' unit; inputs may be up to 2 ** 38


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
    """As `skinny.gemm`, for one row that is in the order of the weight's columns."""
    words = weight.codes.view(torch.int32)
    _quantized_gemv[(triton.cdiv(weight.outputs, tiling.block_n),)](
        *(x, words, bias, out, alpha, *(norm or (None, 0.0))),
        **quant_args(weight),
        N=out.shape[1],
        K=x.shape[1],
        GATED=weight.outputs > out.shape[1],
        BLOCK_N=tiling.block_n,
        BLOCK_WORDS=tiling.block_k * weight.bits // 32,
        PREFETCH=tiling.stages,
        num_warps=tiling.warps,
        num_stages=1,
        **launch_options(pdl),
    )


@triton.jit
def _quantized_gemv(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CODES: tl.constexpr = 8 if FORMAT == "nibbles" else 4  # in a word
    WORDS: tl.constexpr = WIDTH // CODES
    GROUPS: tl.constexpr = WIDTH // GROUP
    HALVES: tl.constexpr = 2 if GATED else 1
    block, local = tl.program_id(0), tl.arange(0, BLOCK_N)
    first, offs_n = block.to(tl.int64) * (BLOCK_N // HALVES), local // HALVES
    if N % (BLOCK_N // HALVES):  # otherwise the offsets stay constants
        offs_n = tl.minimum(offs_n, N - 1 - first)
    offs_n += local % HALVES * N
    sources = (words_ptr, scales_ptr, zeros_ptr, first, offs_n[:, None])
    loaded = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(PREFETCH):
        loaded += (_load(sources, step, BLOCK_WORDS, WORDS, GROUPS),)
    pdl_wait(PDL)

    acc = tl.zeros([BLOCK_N, BLOCK_WORDS], tl.float32)
    squares = tl.zeros([BLOCK_WORDS], tl.float32)
    for step in tl.static_range((WORDS + BLOCK_WORDS - 1) // BLOCK_WORDS):
        if (step + PREFETCH) * BLOCK_WORDS < WORDS:
            loaded += (_load(sources, step + PREFETCH, BLOCK_WORDS, WORDS, GROUPS),)
        words, scales, zeros = loaded[step]
        in_word = tl.arange(0, CODES)[None, :]
        columns = CODES * (step * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[:, None]) + in_word
        x = tl.load(x_ptr + columns, columns < K, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += tl.sum(x * x, 1)
            x *= tl.load(norm_ptr + columns, columns < K, 0.0).to(tl.float32)
        sums = tl.full(acc.shape, -0.0, tl.float32)  # unlike 0.0, it costs nothing to add
        if zeros_ptr is not None or (FORMAT != "fp8" and table_ptr is None):
            midpoint = 0 if FORMAT == "fp8" or table_ptr is not None else 8 if CODES == 8 else 128
            sums += (-midpoint - zeros) * (tl.sum(x, 1) * _SMALL)[None, :]
        for index in tl.static_range(CODES):
            column = tl.sum(tl.where(in_word == index, x, -0.0), 1)[None, :]
            sums += _scaled_multiply(words, index, column, table_ptr, FORMAT)
        acc += sums * scales
    y = tl.sum(acc, 1) * (1 / _SMALL)
    if GROUPS == 1:
        y *= tl.load(scales_ptr + first + offs_n)
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    epilogue(y[None, :], block, first + offs_n, bias_ptr, out_ptr, alpha, 1, N, GATED)


@triton.jit
def _load(
    sources: tl.tuple,
    STEP: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's words, with their scales and zeros."""
    words_ptr, scales_ptr, zeros_ptr, first, offs_n = sources
    offs = tl.arange(0, BLOCK_WORDS)[None, :]
    words_ptr = _one_per_thread(
        words_ptr + first * WORDS + offs + STEP * BLOCK_WORDS, offs_n * WORDS
    )
    offs += STEP * BLOCK_WORDS
    words = tl.load(words_ptr, offs < WORDS, 0, eviction_policy="evict_first")
    groups = first * GROUPS + tl.minimum(offs // (WORDS // GROUPS), GROUPS - 1)
    scales, zeros = 1.0, 0.0
    if GROUPS > 1:
        scales = tl.load(_one_per_thread(scales_ptr + groups, offs_n * GROUPS))
    if zeros_ptr is not None:
        zeros = tl.load(_one_per_thread(zeros_ptr + groups, offs_n * GROUPS))
    return words, scales, zeros


@triton.jit
def _scaled_multiply(
    words: tl.tensor, INDEX: tl.constexpr, x: tl.tensor, table_ptr: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """`_SMALL` times `x` times each word's code number `INDEX`, with integers read as unsigned.

    A GPU converts integers slowly, but multiplies subnormals at full speed. So a code's bits are
    read as a tiny float, and `x` is scaled up to compensate.
    """
    if table_ptr is not None:
        values, factor = lookup(table_ptr, words >> 4 * INDEX), _SMALL
    else:
        if FORMAT == "fp8":
            bits, factor = words << 24 - 8 * INDEX >> 4 & -0x78100000, _SMALL * 2.0**120
        else:  # a shift takes time, so a code stays where it is within its half of the word
            BITS: tl.constexpr = 8 if FORMAT == "int8" else 4
            SHIFT: tl.constexpr = BITS * INDEX % 16
            if FORMAT == "int8":
                words ^= -0x7F7F7F80
            bits = words >> BITS * INDEX - SHIFT & (1 << BITS) - 1 << SHIFT
            factor = _SMALL * 2.0 ** (149 - SHIFT)
        values = bits.to(tl.float32, bitcast=True)
    return values * (x * factor)


@triton.jit
def _one_per_thread(base_ptr: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Pointers whose load gives each thread one column, which avoids a layout conversion.

    Triton spreads threads along what looks contiguous, and does not vectorize unaligned loads.
    """
    return tl.multiple_of(tl.max_contiguous(base_ptr + offsets, [1, 2]), [1, 1])
