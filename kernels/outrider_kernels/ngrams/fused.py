"""`reference.continuation` in Triton, a row to a program."""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.ngrams.reference import LONGEST_MATCH


def continuation(history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    out = rows.new_empty(len(rows), count)
    sizes = (count, triton.next_power_of_2(count), LONGEST_MATCH, 2048)
    _continue[(len(rows),)](history, history.stride(0), lasts, rows, out, *sizes, num_warps=16)
    return out


@triton.jit(do_not_specialize=["row_stride", "rows_ptr"])
def _continue(
    history_ptr: tl.tensor,
    row_stride: tl.tensor,
    lasts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(rows_ptr + tl.program_id(0))
    last = tl.load(lasts_ptr + row).to(tl.int32)
    tokens_ptr = history_ptr + row * row_stride
    # A match is known by where its continuation starts. The length ranks it first, and then that.
    best = last.to(tl.int64)
    for first in range(1, last + 1, BLOCK):
        starts = first + tl.arange(0, BLOCK)
        agrees, lengths = starts <= last, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(LONGEST):
            inside = (starts <= last) & (starts > back)
            own = tl.load(tokens_ptr + tl.maximum(last - back, 0))
            agrees &= inside & (tl.load(tokens_ptr + starts - 1 - back, inside, 0) == own)
            lengths += agrees.to(tl.int64)
        best = tl.maximum(best, tl.max(tl.where(starts <= last, lengths << 32 | starts, 0)))
    start = best.to(tl.int32)
    places = tl.arange(0, BLOCK_COUNT)
    drafts = tl.load(tokens_ptr + start + places % (last + 1 - start))
    tl.store(out_ptr + tl.program_id(0) * COUNT + places, drafts, places < COUNT)
