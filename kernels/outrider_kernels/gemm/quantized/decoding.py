"""From codes to weights, in Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.quantized import QuantizedWeight

HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)
_FORMS = {torch.uint8: "nibbles", torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def describe(weight: QuantizedWeight) -> dict[str, Any]:
    """The arguments that every kernel takes, after the codes."""
    return {
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "table_ptr": weight.table,
        "FORM": _FORMS[weight.codes.dtype],
        "WIDTH": weight.width,
        "GROUP": weight.group,
    }


def expand(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[outputs, width]"""
    out, block = weight.codes.new_empty(weight.outputs, weight.width, dtype=dtype), 512
    _expand[(weight.outputs, triton.cdiv(weight.width, 8 * block))](
        weight.codes.view(torch.int32 if weight.bits == 4 else torch.int64),
        out,
        **describe(weight),
        BLOCK=block,
    )
    return out


@triton.jit
def _expand(
    words_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A word has eight codes."""
    line, in_word = tl.program_id(0).to(tl.int64), tl.arange(0, 8)[None, :]
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside, groups = places < WIDTH // 8, line * (WIDTH // GROUP) + places // (GROUP // 8)
    words = tl.load(words_ptr + line * (WIDTH // 8) + places, inside, 0)
    values = value_in(words, in_word, table_ptr, FORM)
    if zeros_ptr is not None:
        values -= tl.load(zeros_ptr + groups, inside)
    values *= tl.load(scales_ptr + groups, inside)
    tl.store(out_ptr + line * WIDTH + 8 * places + in_word, values, inside)


@triton.jit
def value_in(
    words: tl.tensor, place: tl.tensor, table_ptr: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """The value of each word's code number `place`, in float32.

    A GPU is slow to convert numbers, so a code becomes the low bits of 2 ** 23 instead.
    """
    if FORM == "fp8":  # by way of float16's bits, since Triton has no e4m3 on cards before Ada
        bits = (words >> 8 * place).to(tl.int8).to(tl.int16) << 7 & -0x4080
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FORM == "int8":
        bits = ((words >> 8 * place).to(tl.int32) & 255) ^ 0x4B000080
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif table_ptr is None:
        bits = (words.to(tl.int32) >> 4 * place & 15) | 0x4B000000
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = look_up(table_ptr, words.to(tl.int32) >> 4 * place)
    return values


@triton.jit
def look_up(table_ptr: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """By the low four bits of each."""
    if HAS_ASSEMBLY:  # each thread holds one entry, and asks the thread whose number is the code
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        ask: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        arguments = [tl.load(table_ptr + lane % 16), codes]
        values = tl.inline_asm_elementwise(ask, "=f,f,r", arguments, tl.float32, True, 1)
    else:
        values = tl.load(table_ptr + (codes & 15))
    return values
