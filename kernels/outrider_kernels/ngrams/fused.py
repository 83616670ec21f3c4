"""`reference.ngram_lookup` in Triton, a row to a program."""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.ngrams.reference import MAX_NGRAM


def ngram_lookup(history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    out = rows.new_empty(len(rows), count)
    sizes = (count, triton.next_power_of_2(count), MAX_NGRAM, 2048)
    _ngram_lookup[(len(rows),)](history, history.stride(0), lasts, rows, out, *sizes, num_warps=16)
    return out


@triton.jit(do_not_specialize=["row_stride", "rows_ptr"])
def _ngram_lookup(
    history_ptr: tl.tensor,
    row_stride: tl.tensor,
    lasts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    MAX_NGRAM_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(rows_ptr + tl.program_id(0))
    last = tl.load(lasts_ptr + row).to(tl.int32)
    tokens_ptr = history_ptr + row * row_stride
    # A match is packed as its length, then the position after it, so max() picks the best.
    best = last.to(tl.int64)
    for first in range(1, last + 1, BLOCK):
        starts = first + tl.arange(0, BLOCK)
        matches, lengths = starts <= last, tl.zeros([BLOCK], tl.int64)
        for back in tl.static_range(MAX_NGRAM_SIZE):
            inside = (starts <= last) & (starts > back)
            expected = tl.load(tokens_ptr + tl.maximum(last - back, 0))
            matches &= inside & (tl.load(tokens_ptr + starts - 1 - back, inside, 0) == expected)
            lengths += matches.to(tl.int64)
        best = tl.maximum(best, tl.max(tl.where(starts <= last, lengths << 32 | starts, 0)))
    start = best.to(tl.int32)
    offs = tl.arange(0, BLOCK_COUNT)
    drafts = tl.load(tokens_ptr + start + offs % (last + 1 - start))
    tl.store(out_ptr + tl.program_id(0) * COUNT + offs, drafts, offs < COUNT)
