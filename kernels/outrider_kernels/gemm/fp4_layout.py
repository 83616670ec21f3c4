"""The one layout in which the GPU kernels read MXFP4 and NVFP4 weights.

A 16-byte chunk has 32 inputs of one row. Its word w has four pairs of codes, and pair j is inputs
8j + 2w and 8j + 2w + 1: what lane w of a quad holds of the tensor cores' left operand. A code's
bits lie so that a shift and a mask make it a bfloat16 of 2 ** -126 times its value. The block
scales are recoded to undo that factor, so one exact multiplication gives a pair of weights.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.quantized import (
    E8M0_BIAS,
    FP4_BLOCKS,
    EncodedWeight,
    Fp4Format,
    Fp4Weight,
    e2m1_table,
    split_nibbles,
)

TILE_ROWS = 8
TILE_INPUTS = 64
CHUNK_INPUTS = 32

# For each input of a word, the places of its code's four bits: mantissa, exponent (two), sign.
_BIT_PLACES = (
    (0, 1, 2, 9), (16, 17, 18, 25),
    (4, 5, 6, 13), (20, 21, 22, 29),
    (10, 11, 12, 19), (26, 27, 28, 3),
    (14, 7, 8, 15), (30, 23, 24, 31),
)  # fmt: skip
_CODE_EXPONENT = 126
_NVFP4_EXPONENT = 118  # the most that leaves 448 finite
_NVFP4_HIGH_BITS = 0x7000
_STEP_WEIGHTS = 1 << 24  # packed at a time, which bounds the memory that loading needs


@dataclass(frozen=True)
class PackedFp4(EncodedWeight):
    """An `Fp4Weight` reordered for the GPU, and padded with zeros to tiles of 8 rows by 64 inputs.

    weight = code * 2 ** -126 * block scale * row scale. As bfloat16, a block scale's bits are
    `byte << 7` in MXFP4, and `byte << 4 | 0x7000` in NVFP4.
    """

    codes: Tensor  # [rows / 8, width / 32, 8, 4], int32
    scales: Tensor  # [rows / 8, width / 64, 8, 2 in MXFP4 or 4 in NVFP4], uint8
    row_scales: Tensor  # [outputs], float32
    inputs: int

    @property
    def format(self) -> Fp4Format:
        return "mxfp4" if self.block == FP4_BLOCKS["mxfp4"] else "nvfp4"

    @property
    def block(self) -> int:
        return TILE_INPUTS // self.scales.shape[-1]

    @property
    def outputs(self) -> int:
        return self.row_scales.shape[-1]

    @property
    def width(self) -> int:
        return self.codes.shape[-3] * CHUNK_INPUTS

    def __len__(self) -> int:
        """Its outputs, or a stack's experts."""
        return len(self.row_scales)

    def dequantized(self) -> Tensor:
        words = _by_row(self.codes).unflatten(-1, (-1, 4))
        places = torch.tensor(_BIT_PLACES, dtype=torch.int32, device=words.device)
        codes = torch.zeros_like(words[..., None])
        for bit in range(4):
            codes = codes | (words[..., None] >> places[:, bit] & 1) << bit
        codes = codes.unflatten(-1, (4, 2)).transpose(-3, -2).flatten(-4)
        bits = _by_row(self.scales).to(torch.int16)
        bits = bits << 7 if self.format == "mxfp4" else bits << 4 | _NVFP4_HIGH_BITS
        scales = bits.view(torch.bfloat16).float() * 2.0**-_CODE_EXPONENT
        values = e2m1_table(codes.device)[codes] * scales.repeat_interleave(self.block, -1)
        return values[..., : self.outputs, : self.inputs] * self.row_scales[..., None]


def pack_fp4(weight: Fp4Weight) -> PackedFp4:
    """Reorder one matrix. Pack experts one at a time, and then stack them."""
    tiles = -(-weight.outputs // TILE_ROWS)
    steps = -(-weight.inputs // TILE_INPUTS)
    packed = PackedFp4(
        weight.codes.new_empty(tiles, 2 * steps, TILE_ROWS, 4, dtype=torch.int32),
        weight.codes.new_empty(tiles, steps, TILE_ROWS, TILE_INPUTS // weight.block),
        weight.codes.new_empty(weight.outputs, dtype=torch.float32),
        weight.inputs,
    )
    count = max(_STEP_WEIGHTS // (TILE_ROWS * packed.width), 1)
    for first in range(0, tiles, count):
        rows = slice(first * TILE_ROWS, (first + count) * TILE_ROWS)
        part = weight.with_tensors({name: one[rows] for name, one in weight.tensors.items()})
        codes, scales, packed.row_scales[rows] = _recode(part)
        words = _to_words(_padded(codes, packed.width // 2))
        scales = _padded(scales, packed.width // weight.block)
        for tiled, by_row in ((packed.codes, words), (packed.scales, scales)):
            by_tile = by_row.view(-1, TILE_ROWS, tiled.shape[1], tiled.shape[3])
            tiled[first : first + count] = by_tile.transpose(1, 2)
    return packed


def _recode(weight: Fp4Weight) -> tuple[Tensor, Tensor, Tensor]:
    """Its codes, block scales and row scales as `PackedFp4` means them, still in plain order."""
    blocks = weight.codes.unflatten(1, (-1, weight.block // 2))
    if weight.global_scales is None:
        # A block of zeros may have any scale, which must not push the others out of float16.
        exponents = weight.scales.int() * (blocks & 0x77).amax(2).bool()
        largest = exponents.amax(1, keepdim=True).clamp_(min=1)
        scales = (exponents - largest + (E8M0_BIAS + _CODE_EXPONENT)).clamp_(min=0)
        return weight.codes, scales.byte(), (largest[:, 0] << 23).view(torch.float32)
    values = weight.scales.view(torch.float8_e4m3fn).float()
    scales = (values * 2.0**_NVFP4_EXPONENT).view(torch.int32) >> 20 & 255
    codes = (blocks * (values > 0)[..., None]).flatten(1)  # no byte stands for a scale of zero
    return codes, scales.byte(), weight.global_scales * 2.0 ** (_CODE_EXPONENT - _NVFP4_EXPONENT)


def _to_words(codes: Tensor) -> Tensor:
    """From [rows, width / 2] bytes, each of which is a pair, to [rows, width / 32, 4] words."""
    every_byte = split_nibbles(torch.arange(256, dtype=torch.uint8)[:, None]).long()
    bits = (every_byte[..., None] >> torch.arange(4) & 1).flatten(1)
    tables = (bits << torch.tensor(_BIT_PLACES).view(4, 1, 8)).sum(2).int().to(codes.device)
    pairs = codes.view(len(codes), -1, 4, 4)
    words = tables[0][pairs[:, :, 0].int()]
    for pair in range(1, 4):
        words |= tables[pair][pairs[:, :, pair].int()]
    return words


def _padded(matrix: Tensor, columns: int) -> Tensor:
    padding = (0, columns - matrix.shape[1], 0, -len(matrix) % TILE_ROWS)
    return functional.pad(matrix, padding).contiguous()


def _by_row(tiled: Tensor) -> Tensor:
    return tiled.transpose(-3, -2).flatten(-2).flatten(-3, -2)
