"""`few_rows`' element-wise product, on codes. A thread takes a word of each of several lines.

The steps are unrolled, so that addresses are constants and several steps' loads are under way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.quantized.decoding import describe, look_up
from outrider_kernels.gemm.skinny import finish
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.ops.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_SMALL = tl.constexpr(2.0**-60)  # the sums' unit; inputs may be up to 2 ** 38


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`, for one row that is in the order of the weight's columns."""
    words = weight.codes.view(torch.int32)
    _multiply[(triton.cdiv(weight.outputs, tiling.outputs),)](
        *(x, words, bias, out, added_times, *(norm or (None, 0.0))),
        **describe(weight),
        OUTPUTS=out.shape[1],
        INPUTS=x.shape[1],
        GATED=weight.outputs > out.shape[1],
        BLOCK_OUTPUTS=tiling.outputs,
        BLOCK_WORDS=tiling.inputs * weight.bits // 32,
        AHEAD=tiling.stages,
        num_warps=tiling.warps,
        num_stages=1,
        **launch_options(dependent),
    )


@triton.jit
def _multiply(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    CODES: tl.constexpr = 8 if FORM == "nibbles" else 4  # in a word
    WORDS: tl.constexpr = WIDTH // CODES
    GROUPS: tl.constexpr = WIDTH // GROUP
    HALVES: tl.constexpr = 2 if GATED else 1
    block, own = tl.program_id(0), tl.arange(0, BLOCK_OUTPUTS)
    first, lines = block.to(tl.int64) * (BLOCK_OUTPUTS // HALVES), own // HALVES
    if OUTPUTS % (BLOCK_OUTPUTS // HALVES):  # or else the lines are constants, which saves work
        lines = tl.minimum(lines, OUTPUTS - 1 - first)
    lines += own % HALVES * OUTPUTS
    sources = (words_ptr, scales_ptr, zeros_ptr, first, lines[:, None])
    loaded = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(AHEAD):
        loaded += (_load(sources, step, BLOCK_WORDS, WORDS, GROUPS),)
    await_inputs(DEPENDENT)

    products = tl.zeros([BLOCK_OUTPUTS, BLOCK_WORDS], tl.float32)
    squares = tl.zeros([BLOCK_WORDS], tl.float32)
    for step in tl.static_range((WORDS + BLOCK_WORDS - 1) // BLOCK_WORDS):
        if (step + AHEAD) * BLOCK_WORDS < WORDS:
            loaded += (_load(sources, step + AHEAD, BLOCK_WORDS, WORDS, GROUPS),)
        words, scales, zeros = loaded[step]
        in_word = tl.arange(0, CODES)[None, :]
        columns = CODES * (step * BLOCK_WORDS + tl.arange(0, BLOCK_WORDS)[:, None]) + in_word
        x = tl.load(x_ptr + columns, columns < INPUTS, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += tl.sum(x * x, 1)
            x *= tl.load(norm_ptr + columns, columns < INPUTS, 0.0).to(tl.float32)
        sums = tl.full(products.shape, -0.0, tl.float32)  # unlike 0.0, it costs nothing to add
        if zeros_ptr is not None or (FORM != "fp8" and table_ptr is None):
            middle = 0 if FORM == "fp8" or table_ptr is not None else 8 if CODES == 8 else 128
            sums += (-middle - zeros) * (tl.sum(x, 1) * _SMALL)[None, :]
        for place in tl.static_range(CODES):
            column = tl.sum(tl.where(in_word == place, x, -0.0), 1)[None, :]
            sums += _small_product(words, place, column, table_ptr, FORM)
        products += sums * scales
    y = tl.sum(products, 1) * (1 / _SMALL)
    if GROUPS == 1:
        y *= tl.load(scales_ptr + first + lines)
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    finish(y[None, :], block, first + lines, bias_ptr, out_ptr, added_times, 1, OUTPUTS, GATED)


@triton.jit
def _load(
    sources: tl.tuple,
    STEP: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's words, with their scales and zeros."""
    words_ptr, scales_ptr, zeros_ptr, first, lines = sources
    places = tl.arange(0, BLOCK_WORDS)[None, :]
    words_ptr = _one_a_thread(
        words_ptr + first * WORDS + places + STEP * BLOCK_WORDS, lines * WORDS
    )
    places += STEP * BLOCK_WORDS
    words = tl.load(words_ptr, places < WORDS, 0, eviction_policy="evict_first")
    groups = first * GROUPS + tl.minimum(places // (WORDS // GROUPS), GROUPS - 1)
    scales, zeros = 1.0, 0.0
    if GROUPS > 1:
        scales = tl.load(_one_a_thread(scales_ptr + groups, lines * GROUPS))
    if zeros_ptr is not None:
        zeros = tl.load(_one_a_thread(zeros_ptr + groups, lines * GROUPS))
    return words, scales, zeros


@triton.jit
def _small_product(
    words: tl.tensor, PLACE: tl.constexpr, x: tl.tensor, table_ptr: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """`_SMALL` times `x` times each word's code number `PLACE`; an integer counts from 0.

    A GPU is slow to convert numbers, and quick with subnormal ones. So a code's bits are read as a
    tiny float, and `x` makes up for that.
    """
    if table_ptr is not None:
        values, factor = look_up(table_ptr, words >> 4 * PLACE), _SMALL
    else:
        if FORM == "fp8":
            bits, factor = words << 24 - 8 * PLACE >> 4 & -0x78100000, _SMALL * 2.0**120
        else:  # a shift takes time, so a code stays where it is within its half of the word
            BITS: tl.constexpr = 8 if FORM == "int8" else 4
            SHIFT: tl.constexpr = BITS * PLACE % 16
            if FORM == "int8":
                words ^= -0x7F7F7F80
            bits = words >> BITS * PLACE - SHIFT & (1 << BITS) - 1 << SHIFT
            factor = _SMALL * 2.0 ** (149 - SHIFT)
        values = bits.to(tl.float32, bitcast=True)
    return values * (x * factor)


@triton.jit
def _one_a_thread(base_ptr: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Pointers whose load gives each thread one column. Other layouts cost a trip between threads.

    Triton lays threads along what seems contiguous, and joins no loads that seem unaligned.
    """
    return tl.multiple_of(tl.max_contiguous(base_ptr + offsets, [1, 2]), [1, 1])
