"""Asks for memory to be brought into the L2 cache. That changes no result, so it may come before
`pdl_wait`, and keep the memory busy while a latency-bound kernel runs.
"""

import triton
import triton.language as tl

_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)
_LINE_BYTES = tl.constexpr(64)  # half a cache line, in case a request brings no more


@triton.jit
def prefetch_rows(rows_ptr: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """The first `COLUMNS` elements at each of the addresses in `rows_ptr`, which is 1-D."""
    if _HAS_PTX:
        LINE: tl.constexpr = _LINE_BYTES * 8 // rows_ptr.dtype.element_ty.primitive_bitwidth
        LINES: tl.constexpr = triton.next_power_of_2((COLUMNS + LINE - 1) // LINE)
        at = rows_ptr[:, None] + tl.minimum(tl.arange(0, LINES) * LINE, COLUMNS - 1)[None, :]
        ptx: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(ptx, "=r,l", [at], tl.int32, False, 1)
