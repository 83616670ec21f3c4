"""The inner step of W8A8 GEMMs whose scales change along K, dense and grouped.

The weights are the left operand, so a tile may have as few as 16 tokens. Each step's product is
scaled and added in float32.
"""

import triton
import triton.language as tl

from outrider_kernels.quantized import SCALE_BLOCK

STEP = tl.constexpr(SCALE_BLOCK)  # columns


@triton.jit
def scale_pointers(
    scales_ptr: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
) -> tl.tensor:
    """The first group's scales of the weight's rows from `first`: a scalar, or [BLOCK_N, 1]."""
    if SCALE_ROWS >= BLOCK_N:
        rows = tl.minimum(first, last)
    else:
        rows = tl.minimum(first + tl.arange(0, BLOCK_N), last)[:, None]
    return scales_ptr + (rows // SCALE_ROWS * SCALE_ROWS).to(tl.int64) * GROUPS


@triton.jit
def load_scales(
    pointers: tl.tensor, column: tl.tensor, GROUP: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Those of `column`, which may lie past the end: loops load them one step ahead."""
    return tl.load(pointers + tl.minimum(column // GROUP, GROUPS - 1))


@triton.jit
def scaled_dot(codes: tl.tensor, x: tl.tensor, scales: tl.tensor, y: tl.tensor) -> tl.tensor:
    """y + scales * (codes @ x.T)"""
    ACC: tl.constexpr = tl.int32 if x.dtype.is_int() else tl.float32
    return tl.fma(tl.dot(codes, tl.trans(x), out_dtype=ACC).to(tl.float32), scales, y)
