"""Dequantization in Triton: of a whole weight, and of single codes within other kernels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from outrider_kernels.quantized import QuantizedWeight

HAS_INLINE_ASM = tl.constexpr(not triton.knobs.runtime.interpret)
_FORMATS = {torch.uint8: "nibbles", torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def quant_args(weight: QuantizedWeight) -> dict[str, Any]:
    """The arguments that describe `weight` to a kernel, apart from its codes."""
    return {
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "table_ptr": weight.table,
        "FORMAT": _FORMATS[weight.codes.dtype],
        "WIDTH": weight.width,
        "GROUP": weight.group,
    }


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[outputs, width]"""
    out, block = weight.codes.new_empty(weight.outputs, weight.width, dtype=dtype), 512
    _dequantize[(weight.outputs, triton.cdiv(weight.width, 8 * block))](
        weight.codes.view(torch.int32 if weight.bits == 4 else torch.int64),
        out,
        **quant_args(weight),
        BLOCK=block,
    )
    return out


@triton.jit
def _dequantize(
    words_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A word has eight codes."""
    row, in_word = tl.program_id(0).to(tl.int64), tl.arange(0, 8)[None, :]
    offs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside, groups = offs < WIDTH // 8, row * (WIDTH // GROUP) + offs // (GROUP // 8)
    words = tl.load(words_ptr + row * (WIDTH // 8) + offs, inside, 0)
    values = decode(words, in_word, table_ptr, FORMAT)
    if zeros_ptr is not None:
        values -= tl.load(zeros_ptr + groups, inside)
    values *= tl.load(scales_ptr + groups, inside)
    tl.store(out_ptr + row * WIDTH + 8 * offs + in_word, values, inside)


@triton.jit
def decode(
    words: tl.tensor, index: tl.tensor, table_ptr: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The value of each word's code number `index`, in float32.

    Integer-to-float conversion is slow on a GPU, so the code goes into the low bits of 2 ** 23.
    """
    if FORMAT == "fp8":  # by way of float16's bits, since Triton has no e4m3 on cards before Ada
        bits = (words >> 8 * index).to(tl.int8).to(tl.int16) << 7 & -0x4080
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FORMAT == "int8":
        bits = ((words >> 8 * index).to(tl.int32) & 255) ^ 0x4B000080
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 128)
    elif table_ptr is None:
        bits = (words.to(tl.int32) >> 4 * index & 15) | 0x4B000000
        values = bits.to(tl.float32, bitcast=True) - (2.0**23 + 8)
    else:
        values = lookup(table_ptr, words.to(tl.int32) >> 4 * index)
    return values


@triton.jit
def lookup(table_ptr: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """The table's entries for the low four bits of `codes`."""
    if HAS_INLINE_ASM:  # each lane holds one entry, and a warp shuffle does the lookup
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        arguments = [tl.load(table_ptr + lane % 16), codes]
        values = tl.inline_asm_elementwise(shuffle, "=f,f,r", arguments, tl.float32, True, 1)
    else:
        values = tl.load(table_ptr + (codes & 15))
    return values


@triton.jit
def wait_for_dots() -> None:
    """Ends each step of a loop whose dots take dequantized weights from registers.

    On Hopper, Triton lets such a dot run on into the next step, where ptxas reuses its registers
    while the tensor cores may still read them.
    See https://github.com/triton-lang/triton/issues/9433.
    """
    if HAS_INLINE_ASM and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        wait: tl.constexpr = "wgmma.wait_group.sync.aligned 0; // $0"
        tl.inline_asm_elementwise(wait, "=r", [], tl.int32, False, 1)
