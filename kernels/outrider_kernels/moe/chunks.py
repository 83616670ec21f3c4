"""Dot products for a GEMV whose program is one warp, and whose threads each load 16-byte chunks.

Every tensor here has the warp's lanes as its last dimension, so no value moves between threads.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from outrider_kernels.gemm.quantized.dequant import HAS_INLINE_ASM, decode, quant_args
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.quantized import QuantizedWeight

LANES = tl.constexpr(32)
_NIBBLE_UNIT = tl.constexpr(2.0**-24)
_FP8_TO_FLOATS = tl.constexpr("""{
.reg .b16 low, high, a, b, c, d; .reg .b32 ab, cd;
mov.b32 {low, high}, $4; cvt.rn.f16x2.e4m3x2 ab, low; cvt.rn.f16x2.e4m3x2 cd, high;
mov.b32 {a, b}, ab; mov.b32 {c, d}, cd;
cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
}""")


def has_whole_chunks(stack: Weight) -> bool:
    """Whether its rows, its groups and its inputs can all be cut into chunks."""
    if isinstance(stack, QuantizedWeight):
        return stack.order is None and stack.group * stack.bits % 128 == stack.inputs % 8 == 0
    return isinstance(stack, Tensor) and stack.itemsize == 2 and stack.shape[-1] % 8 == 0


def chunk_args(stack: Weight) -> dict[str, Any]:
    """The arguments that describe `stack` to a kernel. `CODES` is the weights in a chunk."""
    if isinstance(stack, QuantizedWeight):
        layout = {"CODES": 128 // stack.bits, "SCALE_ROWS": stack.scale_rows, **quant_args(stack)}
        return {"words_ptr": stack.codes.view(torch.int32), **layout}
    assert isinstance(stack, Tensor)
    unused = ("scales_ptr", "zeros_ptr", "table_ptr", "FORMAT", "GROUP", "SCALE_ROWS")
    layout = {"CODES": 8, "WIDTH": stack.shape[-1], **dict.fromkeys(unused)}
    return {"words_ptr": stack.view(torch.int32), **layout}


@triton.jit
def load_chunks(
    sources: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    ROWS: tl.constexpr,
    CODES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], ...]:
    """For each of `ROWS` rows, the chunks that begin at `columns`, with their scales and zeros.

    The `first` row, counted over all experts, is a multiple of `ROWS`.
    """
    words_ptr, scales_ptr, zeros_ptr = sources
    loaded = ()  # type: tuple[tuple[tl.tensor, ...], ...]
    for index in tl.static_range(ROWS):
        row = first.to(tl.uint32) + index
        at = 4 * (row.to(tl.int64) * (WIDTH // CODES) + columns // CODES)[:, None] + tl.arange(0, 4)
        words = tl.load(words_ptr + at, inside[:, None], 0, eviction_policy="evict_first")
        scales, zeros = 1.0, 0.0
        if scales_ptr is not None:
            if index % SCALE_ROWS == 0:
                shared = (row // SCALE_ROWS * SCALE_ROWS).to(tl.int64)
                groups = shared * (WIDTH // GROUP) + columns // GROUP
                scales = tl.load(scales_ptr + groups, inside, 0.0)
            else:
                scales = loaded[index - 1][1]
        if zeros_ptr is not None:
            groups = row.to(tl.int64) * (WIDTH // GROUP) + columns // GROUP
            zeros = tl.load(zeros_ptr + groups, inside, 0.0)
        loaded += ((words, scales, zeros),)
    return loaded


@triton.jit
def load_inputs(
    x_ptr: tl.tensor, columns: tl.tensor, inside: tl.tensor, CODES: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The `CODES` inputs of each lane's chunk, in float32."""
    values = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, CODES, 8):
        words_ptr = (x_ptr + columns + start).to(tl.pointer_type(tl.int32))
        at = words_ptr[:, None] + tl.arange(0, 4)
        words = _split(tl.load(at, (inside & (columns + start < K))[:, None], 0))
        for index in tl.static_range(4):
            values += _halves(words[index], x_ptr.dtype.element_ty)
    return values


@triton.jit
def chunk_dot(
    chunk: tl.tuple, x: tl.tuple, table_ptr: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Each lane's chunk, from `load_chunks`, times its inputs."""
    packed, scales, zeros = chunk
    words, total = _split(packed), tl.full([LANES], -0.0, tl.float32)  # -0.0 costs nothing to add
    for word in tl.static_range(4):
        if FORMAT is None:
            values = _halves(words[word], DTYPE)
        else:
            values = _decode_word(words[word], zeros, table_ptr, FORMAT)
        for index in tl.static_range(len(values)):
            total += values[index] * x[word * len(values) + index]
    if FORMAT == "nibbles" and table_ptr is None:
        total *= 1 / _NIBBLE_UNIT
    return total * scales


@triton.jit
def accumulate(
    sums: tl.tuple,
    chunks: tl.tuple,
    x: tl.tuple,
    factor: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    added = ()  # type: tuple[tl.tensor, ...]
    for row in tl.static_range(len(sums)):
        added += (pinned(sums[row] + factor * chunk_dot(chunks[row], x, table_ptr, FORMAT, DTYPE)),)
    return added


@triton.jit
def pinned(sums: tl.tensor) -> tl.tensor:
    """Computed by this point. Else LLVM puts all the loads first, which overflows the registers."""
    if HAS_INLINE_ASM:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def _split(words: tl.tensor) -> tuple[tl.tensor, ...]:
    even, odd = tl.split(tl.reshape(words, [LANES, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _halves(word: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    if tl.bfloat16 == DTYPE:
        low, high = (word << 16).to(tl.float32, bitcast=True), word & -0x10000
        high = high.to(tl.float32, bitcast=True)
    else:
        low = word.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _decode_word(
    word: tl.tensor, zeros: tl.tensor, table_ptr: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Its codes' values, less the zero point. Those of 4-bit integers are in `_NIBBLE_UNIT`s."""
    values = ()  # type: tuple[tl.tensor, ...]
    if FORMAT == "fp8" and HAS_INLINE_ASM and cuda_capability_geq(8, 9):
        types: tl.constexpr = (tl.float32, tl.float32, tl.float32, tl.float32)
        floats = tl.inline_asm_elementwise(_FP8_TO_FLOATS, "=f,=f,=f,=f,r", [word], types, True, 1)
        for index in tl.static_range(4):
            values += (floats[index] - zeros,)
    elif FORMAT != "nibbles":
        for index in tl.static_range(4):
            values += (decode(word, index, None, FORMAT) - zeros,)
    elif table_ptr is not None:
        for index in tl.static_range(8):
            values += (tl.load(table_ptr + (word >> 4 * index & 15)) - zeros,)
    else:
        # Converting integers is slow. So a code stays where it is within its half of the word, and
        # is read as a subnormal float. No float can scale that up to 1, only to `_NIBBLE_UNIT`.
        offset = (zeros + 8) * _NIBBLE_UNIT
        for index in tl.static_range(8):
            tiny = (word >> index // 4 * 16 & 15 << index % 4 * 4).to(tl.float32, bitcast=True)
            values += (tiny * (_NIBBLE_UNIT * 2.0 ** (149 - index % 4 * 4)) - offset,)
    return values
