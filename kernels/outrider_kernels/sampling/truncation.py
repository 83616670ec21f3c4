"""`reference.truncate` in Triton, without a sort and without the host.

Passes that are split over the vocabulary collect a few candidates for a row's cutoff, and one
program then searches among those:

- With top-k, they are the tokens that reach the k-th highest of the maxima of groups of tokens.
- With only top-p, the scores fall into 256 bins, and two passes find the bin that has the cutoff.

Candidates arrive in any order, so their weights are integers, whose sums do not depend on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.sampling.search import in_order

_SPAN = tl.constexpr(4096)
_GROUPS = tl.constexpr(16)  # in a span
_BLOCK = tl.constexpr(256)  # of candidates
_FEW = tl.constexpr(64)  # candidates, which are compared in pairs
_BEST_WEIGHT = tl.constexpr(2.0**40)
_NEVER = tl.constexpr(float("-inf"))
# What is known of a row, in float32 and in int64.
_BEST, _BINS_PER_LOGIT, _CUTOFF, _FLOATS = map(tl.constexpr, range(4))
_COUNT, _WEIGHT_ABOVE, _WEIGHT_IN_ALL, _INTEGERS = map(tl.constexpr, range(4))


def truncate(logits: Tensor, rows: Tensor, settings: Tensor) -> None:
    count, vocab_size = logits.shape
    spans = triton.cdiv(vocab_size, _SPAN.value)
    floats = logits.new_empty(count, _FLOATS.value)
    integers = logits.new_empty((count, _INTEGERS.value), dtype=torch.int64)
    maxima, minima = logits.new_empty(count, spans, _GROUPS.value), logits.new_empty(count, spans)
    sums, candidates = logits.new_empty(count, 2, spans, 16), torch.empty_like(logits)
    given, split = (rows.contiguous(), settings), (spans, count)
    sizes = (vocab_size, spans, triton.next_power_of_2(spans))
    _find_extremes[split](*given, logits, maxima, minima, vocab_size)
    _find_bounds[(count,)](*given, maxima, minima, floats, integers, *sizes)
    for is_fine in range(2):
        _weigh_bins[split](*given, logits, floats, sums, is_fine, *sizes)
    _collect[split](*given, logits, floats, sums, integers, candidates, *sizes, num_warps=8)
    _find_cutoff[(count,)](*given, floats, integers, candidates, vocab_size)
    _mask[split](*given, logits, floats, vocab_size)


@triton.jit
def _settings_of(
    index: tl.tensor, rows_ptr: tl.tensor, settings_ptr: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    at = settings_ptr + 4 * tl.load(rows_ptr + index)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _load_scores(row_ptr: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    scores = tl.load(row_ptr + ids, ids < count, _NEVER)
    return tl.where(scores == scores, scores, _NEVER)


@triton.jit
def _weights(scores: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((scores - best) / temperature) * _BEST_WEIGHT


@triton.jit
def _bins(scores: tl.tensor, floats_ptr: tl.tensor) -> tl.tensor:
    """The best score is in bin 0, and bin 255 has no lower end."""
    gaps = tl.load(floats_ptr + _BEST) - scores
    return tl.minimum(gaps * tl.load(floats_ptr + _BINS_PER_LOGIT), 255.0).to(tl.int32)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    return in_order(score.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _score_of(rank: tl.tensor) -> tl.tensor:
    return in_order(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    scores_ptr: tl.tensor,
    count: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    limit: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    WEIGHED: tl.constexpr,
    SLACK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold at which the scores' number, or weight, reaches `limit`.

    It is `lowest` if none does. It may be too low by `SLACK` in the last place.
    """
    low, high, digits = _rank_of(lowest), _rank_of(highest), tl.arange(0, 16).to(tl.int64)
    if count <= _FEW:
        few = _load_scores(scores_ptr, tl.arange(0, _FEW), count)
        amounts = _weights(few, best, temperature).to(tl.int64) if WEIGHED else 1
        reached = tl.sum(tl.where(few[None, :] >= few[:, None], amounts, 0), 1) >= limit
        low = _rank_of(tl.max(tl.where(reached, tl.maximum(few, lowest), lowest)))
        high = low
    while low + SLACK < high:
        step = (high - low + 16) >> 4
        ranks = low + digits * step
        thresholds = _score_of(tl.minimum(ranks, high))[:, None]
        above = tl.zeros([16, _BLOCK], tl.int64 if WEIGHED else tl.int32)
        for start in range(0, count, _BLOCK):
            scores = _load_scores(scores_ptr, start + tl.arange(0, _BLOCK)[None, :], count)
            if WEIGHED:
                weights = _weights(scores, best, temperature).to(tl.int64)
                above += tl.where(scores >= thresholds, weights, 0)
            else:
                above += (scores >= thresholds).to(tl.int32)
        low = tl.max(tl.where((tl.sum(above, 1) >= limit) & (ranks <= high), ranks, low))
        high = tl.minimum(high, low + step - 1)
    return _score_of(low)


@triton.jit(do_not_specialize=["rows_ptr"])
def _find_extremes(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    minima_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    span, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    temperature, _, _, _ = _settings_of(index, rows_ptr, settings_ptr)
    if temperature > 0:
        # Likely tokens have nearby ids, so neighbours go to different groups.
        groups = tl.arange(0, _GROUPS)
        ids = span * _SPAN + tl.arange(0, _SPAN // _GROUPS)[:, None] * _GROUPS + groups[None, :]
        scores = _load_scores(logits_ptr + index * VOCAB_SIZE, ids, VOCAB_SIZE)
        at = index * tl.num_programs(0) + span
        tl.store(maxima_ptr + at * _GROUPS + groups, tl.max(scores, 0))
        finite = tl.where(scores > _NEVER, scores, 3e38)
        tl.store(minima_ptr + at, tl.min(tl.min(finite, 0)))


@triton.jit(do_not_specialize=["rows_ptr"])
def _find_bounds(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    minima_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    integers_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    temperature, top_k, top_p, _ = _settings_of(index, rows_ptr, settings_ptr)
    if temperature > 0:
        maxima, floats = maxima_ptr + index * SPANS * _GROUPS, floats_ptr + index * _FLOATS
        best = tl.max(_load_scores(maxima, tl.arange(0, BLOCK_SPANS * _GROUPS), SPANS * _GROUPS))
        tl.store(floats + _BEST, best)
        fields = tl.arange(0, 4)
        tl.store(integers_ptr + index * _INTEGERS + fields, 0, fields < _INTEGERS)
        if top_k > 0:
            never, k = tl.full([], _NEVER, tl.float32), top_k.to(tl.int32)
            bound = _search(maxima, SPANS * _GROUPS, never, best, k, best, temperature, False, 4096)
            tl.store(floats + _CUTOFF, bound)
        elif top_p < 1:
            spans = tl.arange(0, BLOCK_SPANS)
            worst = tl.min(tl.load(minima_ptr + index * SPANS + spans, spans < SPANS, 3e38))
            # All the tokens further down than this weigh less than what top-p leaves out.
            reach = tl.minimum(temperature * tl.log(VOCAB_SIZE / (1 - top_p)), best - worst)
            tl.store(floats + _BINS_PER_LOGIT, 256 / tl.maximum(reach, 1e-30))


@triton.jit
def _first_reaching(
    sums_ptr: tl.tensor,
    top_p: tl.tensor,
    IS_FINE: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> tl.tensor:
    """Which of a pass's 16 sums is the first with that share of the row's weight."""
    spans, digits = tl.arange(0, BLOCK_SPANS)[:, None], tl.arange(0, 16)
    at = sums_ptr + spans * 16 + digits[None, :]
    sums = tl.sum(tl.load(at, spans < SPANS, 0.0), 0)
    limit = top_p * tl.max(sums)
    if IS_FINE:
        sums = tl.sum(tl.load(at + SPANS * 16, spans < SPANS, 0.0), 0)
        limit = tl.minimum(limit, tl.max(sums))  # whatever the rounding
    return tl.min(tl.where(sums >= limit, digits, 15))


@triton.jit(do_not_specialize=["rows_ptr", "is_fine"])
def _weigh_bins(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    is_fine: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    """Sums the weights down to every 16th bin, or down to each of the 16 that have the cutoff."""
    span, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    temperature, top_k, top_p, _ = _settings_of(index, rows_ptr, settings_ptr)
    if (temperature > 0) & (top_k == 0) & (top_p < 1):
        floats, sums = floats_ptr + index * _FLOATS, sums_ptr + index * 2 * SPANS * 16
        best, digits = tl.load(floats + _BEST), tl.arange(0, 16)
        last_bins = digits * 16 + 15
        if is_fine != 0:
            coarse = _first_reaching(sums, top_p, False, SPANS, BLOCK_SPANS)
            last_bins = 16 * coarse + digits
            # So that `_collect` need not round the same way to get the same answer.
            tl.store(floats + _CUTOFF, coarse.to(tl.float32), span == 0)
        above = tl.zeros([16, 512], tl.float32)
        for start in range(0, _SPAN, 512):
            ids = span * _SPAN + start + tl.arange(0, 512)[None, :]
            scores = _load_scores(logits_ptr + index * VOCAB_SIZE, ids, VOCAB_SIZE)
            weights = _weights(scores, best, temperature)
            above += tl.where(_bins(scores, floats) <= last_bins[:, None], weights, 0.0)
        tl.store(sums + (is_fine * SPANS + span) * 16 + digits, tl.sum(above, 1))


@triton.jit(do_not_specialize=["rows_ptr"])
def _collect(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    integers_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    span, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    temperature, top_k, top_p, _ = _settings_of(index, rows_ptr, settings_ptr)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
        floats, integers = floats_ptr + index * _FLOATS, integers_ptr + index * _INTEGERS
        ids = span * _SPAN + tl.arange(0, _SPAN)
        scores = _load_scores(logits_ptr + index * VOCAB_SIZE, ids, VOCAB_SIZE)
        if top_k > 0:
            is_candidate = scores >= tl.load(floats + _CUTOFF)
        else:
            sums = sums_ptr + index * 2 * SPANS * 16
            chosen = 16 * tl.load(floats + _CUTOFF).to(tl.int32)
            chosen += _first_reaching(sums, top_p, True, SPANS, BLOCK_SPANS)
            bins = _bins(scores, floats)
            weights = _weights(scores, tl.load(floats + _BEST), temperature).to(tl.int64)
            above = tl.sum(tl.where(bins < chosen, weights, 0))
            tl.atomic_add(integers + _WEIGHT_ABOVE, above, sem="relaxed")
            tl.atomic_add(integers + _WEIGHT_IN_ALL, tl.sum(weights), sem="relaxed")
            is_candidate = bins == chosen
        flags = (is_candidate & (scores > _NEVER)).to(tl.int32)
        count = tl.sum(flags)
        if count > 0:
            first = tl.atomic_add(integers + _COUNT, count.to(tl.int64), sem="relaxed")
            at = index * VOCAB_SIZE + first + tl.cumsum(flags, 0) - 1
            tl.store(candidates_ptr + at, scores, flags != 0)


@triton.jit
def _summarize(
    scores_ptr: tl.tensor,
    count: tl.tensor,
    cutoff: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lowest and the highest score, and the weight of those that reach `cutoff`."""
    lowest, highest = tl.zeros([_BLOCK], tl.float32) + best, tl.full([_BLOCK], _NEVER, tl.float32)
    weight = tl.zeros([_BLOCK], tl.int64)
    for start in range(0, count, _BLOCK):
        ids = start + tl.arange(0, _BLOCK)
        scores = _load_scores(scores_ptr, ids, count)
        lowest = tl.minimum(lowest, tl.where(ids < count, scores, best))
        highest = tl.maximum(highest, scores)
        weight += tl.where(scores >= cutoff, _weights(scores, best, temperature).to(tl.int64), 0)
    return tl.min(lowest), tl.max(highest), tl.sum(weight)


@triton.jit(do_not_specialize=["rows_ptr"])
def _find_cutoff(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    integers_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, min_gap = _settings_of(index, rows_ptr, settings_ptr)
    if temperature > 0:
        floats, integers = floats_ptr + index * _FLOATS, integers_ptr + index * _INTEGERS
        scores, count = candidates_ptr + index * VOCAB_SIZE, tl.load(integers + _COUNT).to(tl.int32)
        best, cutoff = tl.load(floats + _BEST), tl.full([], _NEVER, tl.float32)
        if count > 0:
            cutoff, highest, _ = _summarize(scores, count, best, best, temperature)
            in_all, above = tl.load(integers + _WEIGHT_IN_ALL), tl.load(integers + _WEIGHT_ABOVE)
            if top_k > 0:
                k = top_k.to(tl.int32)
                cutoff = _search(scores, count, cutoff, highest, k, best, temperature, False, 0)
                in_all = _summarize(scores, count, cutoff, best, temperature)[2]
            if top_p < 1:
                limit = tl.maximum((in_all.to(tl.float32) * top_p).to(tl.int64) - above, 1)
                cutoff = _search(scores, count, cutoff, highest, limit, best, temperature, True, 0)
        tl.store(floats + _CUTOFF, tl.maximum(cutoff, best + min_gap))


@triton.jit(do_not_specialize=["rows_ptr"])
def _mask(
    rows_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    floats_ptr: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    span, index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    temperature, _, _, _ = _settings_of(index, rows_ptr, settings_ptr)
    if temperature > 0:
        ids = span * _SPAN + tl.arange(0, _SPAN)
        at = logits_ptr + index * VOCAB_SIZE + ids
        scores, cutoff = (
            tl.load(at, ids < VOCAB_SIZE),
            tl.load(floats_ptr + index * _FLOATS + _CUTOFF),
        )
        tl.store(at, tl.where(scores < cutoff, _NEVER, scores), ids < VOCAB_SIZE)
