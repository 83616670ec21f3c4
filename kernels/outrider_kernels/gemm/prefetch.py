"""Prefetches weights into L2 while a GEMM still waits for the kernel before it. Hopper only."""

import triton
import triton.language as tl


@triton.jit
def prefetch_rows(
    first_ptr: tl.tensor,
    row_count: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """COLUMNS elements of each of ROWS rows, but of no more than `row_count`."""
    THREADS: tl.constexpr = max(32 * tl.extra.cuda.num_warps(), ROWS)
    PIECES: tl.constexpr = THREADS // ROWS  # of a row, so that no thread repeats another's
    offs = tl.arange(0, THREADS)
    rows = tl.minimum(offs // PIECES, row_count - 1)
    pointers = first_ptr + rows * STRIDE + offs % PIECES * (COLUMNS // PIECES)
    size = COLUMNS // PIECES * first_ptr.dtype.element_ty.primitive_bitwidth // 8
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r", [pointers, size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
