"""Reporting logprobs: the likeliest tokens at a position, or those that a request names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledRows, log_softmax

_IMPOSSIBLE_BELOW = -1e15


def ranking(token_ids: list[int], logprobs: list[float]) -> pb.Ranking:
    """From tokens that are sorted already."""
    count = sum(logprob > _IMPOSSIBLE_BELOW for logprob in logprobs)
    return pb.Ranking(token_ids=token_ids[:count], logprobs=logprobs[:count])


class _Wanted(NamedTuple):
    top_count: int
    token_ids: list[int]  # in place of the likeliest
    temperature: float

    @classmethod
    def of(cls, asked: pb.Sampling) -> "_Wanted":
        token_ids = list(dict.fromkeys(asked.logprob_token_ids))
        return cls(0 if token_ids else asked.top_logprobs, token_ids, asked.temperature or 1)


class RawLogprobs(LogitsProcessor[_Wanted]):
    """Changes no logit. It comes first, to see the model's own distribution."""

    def admit(self, new: pb.NewRow) -> _Wanted | None:
        return _Wanted.of(new.sampling) if new.sampling.raw_logprobs else None

    def __call__(self, logits: Tensor, states: Sequence[_Wanted], rows: SampledRows) -> Tensor:
        logprobs = log_softmax(logits)
        _report(logprobs, states, rows)
        rows.score_tokens_by(logprobs)
        return logits


class TopLogprobs(LogitsProcessor[_Wanted]):
    """Changes no logit. It comes last, to see the distribution that is sampled from."""

    def admit(self, new: pb.NewRow) -> _Wanted | None:
        asked = new.sampling
        in_use = (asked.top_logprobs or asked.logprob_token_ids) and not asked.raw_logprobs
        return _Wanted.of(asked) if in_use else None

    def __call__(self, logits: Tensor, states: Sequence[_Wanted], rows: SampledRows) -> Tensor:
        temperatures = rows.column(state.temperature for state in states)
        _report(log_softmax(logits / temperatures), states, rows)
        return logits


def _report(logprobs: Tensor, states: Sequence[_Wanted], rows: SampledRows) -> None:
    """Adds a ranking to the notes of each row that wants one."""
    notes, places = rows.output.result.notes, rows.places.tolist()

    def fill_likeliest(token_ids: list[list[int]], values: list[list[float]]) -> None:
        for place, (count, _, _), ids, own in zip(places, states, token_ids, values, strict=True):
            if count:
                notes[place].top.append(ranking(ids[:count], own[:count]))

    def fill_named(values: list[list[float]]) -> None:
        for place, (_, ids, _), own in zip(places, states, values, strict=True):
            if ids:
                order = sorted(range(len(ids)), key=own.__getitem__, reverse=True)
                notes[place].top.append(ranking([ids[i] for i in order], [own[i] for i in order]))

    if count := max(state.top_count for state in states):
        best = logprobs.topk(count)
        rows.output.when_done(fill_likeliest, best.indices, best.values)
    if width := max(len(state.token_ids) for state in states):
        named = np.zeros((len(states), width), np.int64)
        for padded, state in zip(named, states, strict=True):
            padded[: len(state.token_ids)] = state.token_ids
        rows.output.when_done(fill_named, logprobs.gather(1, upload(named, rows.device)))
