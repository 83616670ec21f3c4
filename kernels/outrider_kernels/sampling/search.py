"""`reference.cutoff` in Triton, without a sort: each pass over the rows fixes four bits of it.

A pass sums the weights above each of 16 candidates, in spans. The next one adds up the spans, and
keeps the highest candidate that reaches the limit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PASSES = 8
_SPAN = 4096
_LOWEST = tl.constexpr(-(2**31))


def cutoff(scores: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    rows, vocab_size = scores.shape
    spans = triton.cdiv(vocab_size, _SPAN)
    inputs = (scores.contiguous(), weights.contiguous(), limits)
    found = scores.new_empty((_PASSES + 1, rows), dtype=torch.int32)
    sums = scores.new_empty(_PASSES + 1, rows, spans, 16)
    out = scores.new_empty(rows, 1)
    for done in range(_PASSES + 1):
        _search[(rows, spans)](
            *inputs, found, sums, out, done, vocab_size, _SPAN, triton.next_power_of_2(spans)
        )
    return out


@triton.jit
def in_order(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that compares as the float does, either way."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit(do_not_specialize=["limits_ptr", "done"])
def _search(
    scores_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    found_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    done: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    row, span = tl.program_id(0), tl.program_id(1)
    rows, spans = tl.num_programs(0), tl.num_programs(1)
    digits = tl.arange(0, 16)
    found = tl.full([], _LOWEST, tl.int32)  # the highest rank known to reach the limit
    if done > 0:
        before, each = (done - 1) * rows + row, tl.arange(0, BLOCK_SPANS)[:, None]
        sums = tl.load(sums_ptr + (before * spans + each) * 16 + digits[None, :], each < spans, 0.0)
        limit = tl.maximum(tl.load(limits_ptr + row), 1e-30)  # with 0, the best still stays
        digit = tl.max(tl.where(tl.sum(sums, 0) >= limit, digits, 0))
        found = tl.load(found_ptr + before) + (digit << (32 - 4 * done))
    if done == 8:
        score = in_order(found).to(tl.float32, bitcast=True)
        tl.store(out_ptr + row, tl.where(found == _LOWEST, float("-inf"), score))
        return

    candidates = found + (digits << (28 - 4 * done))
    above = tl.zeros([16, 512], tl.float32)
    for start in range(0, SPAN, 512):
        ids = span * SPAN + start + tl.arange(0, 512)[None, :]
        at = row.to(tl.int64) * VOCAB_SIZE + ids
        ranks = in_order(tl.load(scores_ptr + at, ids < VOCAB_SIZE).to(tl.int32, bitcast=True))
        weights = tl.load(weights_ptr + at, ids < VOCAB_SIZE, 0.0)
        above += tl.where(ranks >= candidates[:, None], weights, 0.0)
    tl.store(found_ptr + done * rows + row, found)
    tl.store(sums_ptr + ((done * rows + row) * spans + span) * 16 + digits, tl.sum(above, 1))
