"""Reporting logprobs: the likeliest tokens at a position, or those that a request names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledLines, log_softmax

_IMPOSSIBLE_BELOW = -1e15


def top_logprobs_of(token_ids: list[int], logprobs: list[float]) -> pb.TopLogprobs:
    """From tokens that are sorted already."""
    count = sum(logprob > _IMPOSSIBLE_BELOW for logprob in logprobs)
    return pb.TopLogprobs(token_ids=token_ids[:count], logprobs=logprobs[:count])


class _Params(NamedTuple):
    top_count: int
    token_ids: list[int]  # in place of the likeliest
    temperature: float

    @classmethod
    def of(cls, params: pb.Sampling) -> "_Params":
        token_ids = list(dict.fromkeys(params.logprob_token_ids))
        return cls(0 if token_ids else params.top_logprobs, token_ids, params.temperature or 1)


class RawLogprobs(LogitsProcessor[_Params]):
    """Changes no logit. It comes first, to see the model's own distribution."""

    def new_state(self, new: pb.NewRow) -> _Params | None:
        return _Params.of(new.sampling) if new.sampling.raw_logprobs else None

    def __call__(self, logits: Tensor, states: Sequence[_Params], lines: SampledLines) -> Tensor:
        logprobs = log_softmax(logits)
        _report(logprobs, states, lines)
        lines.score_tokens_by(logprobs)
        return logits


class TopLogprobs(LogitsProcessor[_Params]):
    """Changes no logit. It comes last, to see the distribution that is sampled from."""

    def new_state(self, new: pb.NewRow) -> _Params | None:
        params = new.sampling
        in_use = (params.top_logprobs or params.logprob_token_ids) and not params.raw_logprobs
        return _Params.of(params) if in_use else None

    def __call__(self, logits: Tensor, states: Sequence[_Params], lines: SampledLines) -> Tensor:
        temperatures = lines.column(state.temperature for state in states)
        _report(log_softmax(logits / temperatures), states, lines)
        return logits


def _report(logprobs: Tensor, states: Sequence[_Params], lines: SampledLines) -> None:
    """Reports top logprobs for each line whose row wants them."""

    def likeliest(line: int, ids: list[int], scores: list[float]) -> pb.TopLogprobs | None:
        count = states[line].top_count
        return top_logprobs_of(ids[:count], scores[:count]) if count else None

    def named(line: int, scores: list[float]) -> pb.TopLogprobs | None:
        ids = states[line].token_ids
        order = sorted(range(len(ids)), key=scores.__getitem__, reverse=True)
        return top_logprobs_of([ids[i] for i in order], [scores[i] for i in order]) if ids else None

    if count := max(state.top_count for state in states):
        best = logprobs.topk(count)
        lines.report(likeliest, best.indices, best.values)
    if width := max(len(state.token_ids) for state in states):
        token_ids = np.zeros((len(states), width), np.int64)
        for padded, state in zip(token_ids, states, strict=True):
            padded[: len(state.token_ids)] = state.token_ids
        lines.report(named, logprobs.gather(1, upload(token_ids, lines.device)))
