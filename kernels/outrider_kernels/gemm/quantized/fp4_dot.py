"""The inner loop of GEMMs on `PackedFp4` weights, dense and grouped.

The reshapes only rename values: each thread decodes the very words that it multiplies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from outrider_kernels.gemm.fp4_layout import TILE_ROWS, PackedFp4
from outrider_kernels.gemm.quantized.dequant import HAS_INLINE_ASM, wait_for_dots
from outrider_kernels.gemm.transposed import load_tokens

# $0 to $7: the word's weights. $8: the word. $9 and $10: the scales of its halves, in 16 bits.
_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 p<4>, low, high, zero, mantissas; .reg .b16 scale, unused;
mov.b32 {scale, unused}, $9; mov.b32 low, {scale, scale};
mov.b32 {scale, unused}, $10; mov.b32 high, {scale, scale};
mov.b32 zero, 0x80008000;
shl.b32 p0, $8, 6; and.b32 p0, p0, 0x81c081c0;
shl.b32 p1, $8, 2; and.b32 p1, p1, 0x81c081c0;
shf.r.wrap.b32 p2, $8, $8, 4; and.b32 p2, p2, 0x81c081c0;
shr.u32 mantissas, $8, 8; and.b32 p3, $8, 0x81808180;
lop3.b32 p3, mantissas, 0x00400040, p3, 0xea;
fma.rn.bf16x2 p0, p0, low, zero; fma.rn.bf16x2 p1, p1, low, zero;
fma.rn.bf16x2 p2, p2, high, zero; fma.rn.bf16x2 p3, p3, high, zero;
mov.b32 {$0, $1}, p0; mov.b32 {$2, $3}, p1; mov.b32 {$4, $5}, p2; mov.b32 {$6, $7}, p3;
}""")
_EIGHT_BFLOAT16 = tl.constexpr((tl.bfloat16,) * 8)


def fp4_args(weight: PackedFp4, *, gated: bool) -> dict[str, Any]:
    """The arguments that describe `weight` to a kernel, apart from its codes."""
    if gated and weight.outputs % (2 * TILE_ROWS):
        width = weight.outputs // 2
        raise ValueError(
            f"a 4-bit float MLP's width must be a multiple of {TILE_ROWS}, not {width}"
        )
    return {
        "scales_ptr": weight.scales.flatten(-2).view(torch.int32),
        "row_scales_ptr": weight.row_scales,
        "FORMAT": weight.format,
    }


@triton.jit
def fp4_dot(
    y: tl.tensor,
    tokens: tl.tuple,
    first_tile: tl.tensor,
    block: tl.tensor,
    split: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Adds to `y` the `tile_rows` of `block` times the `tokens`, without the row scales.

    The matrix starts at `first_tile` of its stack. The sums do not depend on `BLOCK_K`.
    """
    WIDTH: tl.constexpr = (K + 63) // 64 * 64  # also the words of a tile's codes
    PER_SCALE_WORD: tl.constexpr = 16 if FORMAT == "mxfp4" else 8
    STEPS: tl.constexpr = (WIDTH + SPLIT_K * BLOCK_K - 1) // (SPLIT_K * BLOCK_K)
    SCALE_STEP: tl.constexpr = BLOCK_K // PER_SCALE_WORD
    SCALE_WIDTH: tl.constexpr = WIDTH // PER_SCALE_WORD
    WHOLE: tl.constexpr = STEPS * SPLIT_K * BLOCK_K == K
    tiles = first_tile + _tiles(block, (N + 7) // 8, GATED, y.shape[0] // 8).to(tl.int64)[:, None]
    selectors = _scale_selectors(scales_ptr, FORMAT)
    columns, scale_columns = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, SCALE_STEP)[None, :]
    words_ptr += tiles * WIDTH + columns
    scales_ptr += tiles * SCALE_WIDTH + scale_columns
    for offset in range(STEPS):
        step = split * STEPS + offset
        start, scale_start = step * BLOCK_K, step * SCALE_STEP
        x = load_tokens(tokens, start, K, BLOCK_K, WHOLE)
        words = tl.load(words_ptr + start, (columns < WIDTH - start) | WHOLE, 0)
        inside = (scale_columns < SCALE_WIDTH - scale_start) | WHOLE
        scales = tl.load(scales_ptr + scale_start, inside, 0)
        weights = _decode_tiles(words, scales, selectors, FORMAT, x.dtype)
        y = tl.dot(weights, x, y, input_precision="ieee")
        wait_for_dots()
    return y


@triton.jit
def _tiles(
    block: tl.tensor, TILES: tl.constexpr, GATED: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """As `tile_rows`, in tiles of 8 rows."""
    tiles = block * COUNT + tl.arange(0, COUNT)
    if GATED:
        tiles = tl.minimum(tiles // 2, TILES - 1) + tiles % 2 * TILES
    else:
        tiles = tl.minimum(tiles, TILES - 1)
    return tiles


@triton.jit
def _scale_selectors(scales_ptr: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each chunk and row, the factors that pick a word's two scales from four bytes."""
    chunks = tl.arange(0, 2)[None, None, :, None, None]
    rows = tl.arange(0, 8)[None, None, None, :, None]
    factors = 128 << 8 * (rows % 2 * 2 + chunks) if FORMAT == "mxfp4" else 16 << 16 * chunks
    # Triton decodes in the operand's own layout only if all that goes into it is from a load.
    factors = tl.load(scales_ptr + factors, tl.program_id(0) < factors * 0, factors)
    return factors, factors if FORMAT == "mxfp4" else factors << 8


@triton.jit
def _decode_tiles(
    words: tl.tensor,
    scales: tl.tensor,
    selectors: tl.tuple,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """From [tiles, inputs] words of codes, and their words of scales, to [8 * tiles, inputs]."""
    TILES: tl.constexpr = words.shape[0]
    STEPS: tl.constexpr = words.shape[1] // 64
    if FORMAT == "mxfp4":  # two rows share a word
        scales = tl.broadcast_to(scales[:, :, None], [TILES, 4 * STEPS, 2])
    # All are [tile, step of 64 inputs, chunk, row, word].
    words = tl.reshape(words, [TILES, STEPS, 2, 8, 4])
    scales = tl.reshape(scales, [TILES, STEPS, 1, 8, 1])
    HIGH_BITS: tl.constexpr = 0 if FORMAT == "mxfp4" else 0x7000
    low = _byte_dot(scales, selectors[0], HIGH_BITS)
    high = _byte_dot(scales, selectors[1], HIGH_BITS)
    a, b, c, d, e, f, g, h = _decode_words(words, low, high, DTYPE)
    values = tl.join(tl.join(tl.join(a, b), tl.join(c, d)), tl.join(tl.join(e, f), tl.join(g, h)))
    # The joins add three dimensions: the half of a pair, and the pair's low and high bit.
    return tl.reshape(tl.permute(values, 0, 3, 1, 2, 7, 6, 4, 5), [8 * TILES, 64 * STEPS])


@triton.jit
def _byte_dot(a: tl.tensor, b: tl.tensor, PLUS: tl.constexpr) -> tl.tensor:
    if HAS_INLINE_ASM:
        plus = tl.full([], PLUS, tl.int32)
        dp4a: tl.constexpr = "dp4a.u32.u32 $0, $1, $2, $3;"
        total = tl.inline_asm_elementwise(dp4a, "=r,r,r,r", [a, b, plus], tl.int32, True, 1)
    else:
        total = PLUS
        for byte in tl.static_range(4):
            total += (a >> 8 * byte & 255) * (b >> 8 * byte & 255)
    return total


@triton.jit
def _decode_words(
    words: tl.tensor, low: tl.tensor, high: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each word's eight weights, given the scales' bits for its `low` and `high` four."""
    values = ()  # type: tuple[tl.tensor, ...]
    if HAS_INLINE_ASM and tl.bfloat16 == DTYPE and cuda_capability_geq(8, 0):
        constraints: tl.constexpr = "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r"
        values = tl.inline_asm_elementwise(
            _TO_BFLOAT16, constraints, [words, low, high], _EIGHT_BFLOAT16, True, 1
        )
    else:
        pairs = (
            words << 6 & -0x7E3F7E40,  # the mask is 0x81C081C0
            words << 2 & -0x7E3F7E40,
            (words >> 4 & 0x01C081C0) | (words << 28 & -0x80000000),
            (words & -0x7E7F7E80) | (words >> 8 & 0x00400040),
        )
        for pair in tl.static_range(4):
            scales = ((low if pair < 2 else high) << 16).to(tl.float32, bitcast=True)
            even = (pairs[pair] << 16).to(tl.float32, bitcast=True)
            odd = (pairs[pair] & -0x10000).to(tl.float32, bitcast=True)
            values += ((even * scales).to(DTYPE), (odd * scales).to(DTYPE))
    return values
