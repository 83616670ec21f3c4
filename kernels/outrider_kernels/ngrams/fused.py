"""`reference` in Triton, a row to a program."""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.compiles import unspecialized_jit
from outrider_kernels.ngrams.reference import LONG_MATCH, MAX_NGRAM

_MAX_NGRAM = tl.constexpr(MAX_NGRAM)
_LONG_MATCH = tl.constexpr(LONG_MATCH)
_MAX_DRAFTS = tl.constexpr(32)
_BLOCK = tl.constexpr(2048)


def ngram_lookup(history: Tensor, lasts: Tensor, rows: Tensor, count: int) -> Tensor:
    out = rows.new_empty(len(rows), count)
    sizes = (count, triton.next_power_of_2(count))
    _ngram_lookup[(len(rows),)](history, history.stride(0), lasts, rows, out, *sizes, num_warps=16)
    return out


def replace_long_matches(
    history: Tensor, lasts: Tensor, last_tokens: Tensor, rows: Tensor, drafts: Tensor, out: Tensor
) -> None:
    count = drafts.shape[1]
    assert count <= _MAX_DRAFTS.value and out.stride(1) == 1
    inputs = (history, history.stride(0), lasts, last_tokens, rows, drafts.contiguous(), count)
    _replace_long_matches[(len(rows),)](*inputs, out, out.stride(0), num_warps=16)


@triton.jit(do_not_specialize=["row_stride", "rows_ptr"])
def _ngram_lookup(
    history_ptr: tl.tensor,
    row_stride: tl.tensor,
    lasts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ptr: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
) -> None:
    row = tl.load(rows_ptr + tl.program_id(0))
    last = tl.load(lasts_ptr + row).to(tl.int32)
    tokens_ptr = history_ptr + row * row_stride
    start = _after_best_match(tokens_ptr, last)
    offs = tl.arange(0, BLOCK_COUNT)
    drafts = tl.load(tokens_ptr + start + offs % (last + 1 - start))
    tl.store(out_ptr + tl.program_id(0) * COUNT + offs, drafts, offs < COUNT)


@unspecialized_jit
def _replace_long_matches(
    history_ptr: tl.tensor,
    row_stride: tl.tensor,
    lasts_ptr: tl.tensor,
    last_tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    count: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    index, offs = tl.program_id(0), tl.arange(0, _MAX_DRAFTS)
    row = tl.load(rows_ptr + index)
    last = tl.load(lasts_ptr + row).to(tl.int32)
    last_token = tl.load(last_tokens_ptr + row).to(tl.int32)
    drafts = tl.load(drafts_ptr + index * count + offs, offs < count, 0)
    tokens_ptr = history_ptr + row * row_stride
    if last >= _LONG_MATCH:
        earlier = last - _LONG_MATCH
        start = _after_best_match(tokens_ptr, earlier)
        period, recent = earlier + 1 - start, tl.arange(0, _LONG_MATCH)
        is_kept = recent < _LONG_MATCH - 1  # the last token is not in `history` yet
        actual = tl.where(is_kept, tl.load(tokens_ptr + earlier + 1 + recent, is_kept), last_token)
        misses = tl.sum((tl.load(tokens_ptr + start + recent % period) != actual).to(tl.int32))
        predicted = tl.load(tokens_ptr + start + (_LONG_MATCH + offs) % period)
        drafts = tl.where(misses == 0, predicted.to(tl.int64), drafts)
    tl.store(tokens_ptr + last, last_token)
    tl.store(out_ptr + index * out_stride + offs, drafts, offs < count)


@triton.jit
def _after_best_match(tokens_ptr: tl.tensor, last: tl.tensor) -> tl.tensor:
    # A match is packed as its length, then the position after it, so max() picks the best.
    best = last.to(tl.int64)
    for first in range(1, last + 1, _BLOCK):
        starts = first + tl.arange(0, _BLOCK)
        matches, lengths = starts <= last, tl.zeros([_BLOCK], tl.int64)
        for back in tl.static_range(_MAX_NGRAM):
            inside = (starts <= last) & (starts > back)
            expected = tl.load(tokens_ptr + tl.maximum(last - back, 0))
            matches &= inside & (tl.load(tokens_ptr + starts - 1 - back, inside, 0) == expected)
            lengths += matches.to(tl.int64)
        best = tl.maximum(best, tl.max(tl.where(starts <= last, lengths << 32 | starts, 0)))
    return best.to(tl.int32)
