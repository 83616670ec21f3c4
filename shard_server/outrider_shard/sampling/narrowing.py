"""Processors that leave only the likelier tokens. Tokens tied with the last one kept stay too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import Processor, Rows


class _Limit(NamedTuple):
    temperature: float
    value: float


def _limit(new: pb.NewRow, value: float, *, in_use: bool) -> _Limit | None:
    temperature = new.sampling.temperature
    return _Limit(temperature, value) if in_use and temperature > 0 else None


def _scores(logits: Tensor, limits: Sequence[_Limit], rows: Rows) -> Tensor:
    return logits / rows.column(limit.temperature for limit in limits)


def _last_within(ranked_scores: Tensor, limits: Sequence[_Limit], rows: Rows) -> Tensor:
    """The index of the token that takes the summed probability to the limit."""
    mass = rows.column(limit.value for limit in limits)
    return (ranked_scores.softmax(-1).cumsum(-1)[:, :-1] < mass).sum(-1, keepdim=True)


class TopK(Processor[_Limit]):
    def admit(self, new: pb.NewRow) -> _Limit | None:
        return _limit(new, new.sampling.top_k, in_use=new.sampling.top_k > 0)

    def __call__(self, logits: Tensor, states: Sequence[_Limit], rows: Rows) -> Tensor:
        counts = np.minimum([int(state.value) for state in states], logits.shape[1])
        best = logits.topk(int(counts.max())).values
        lowest = best.gather(1, rows.column(counts - 1, np.int64))
        return logits.masked_fill_(logits < lowest, -torch.inf)


class TopP(Processor[_Limit]):
    def admit(self, new: pb.NewRow) -> _Limit | None:
        asked = new.sampling
        return _limit(new, asked.top_p, in_use=asked.HasField("top_p") and asked.top_p < 1)

    def __call__(self, logits: Tensor, states: Sequence[_Limit], rows: Rows) -> Tensor:
        ranked = logits.sort(descending=True).values
        lowest = ranked.gather(1, _last_within(_scores(ranked, states, rows), states, rows))
        return logits.masked_fill_(logits < lowest, -torch.inf)


class MinP(Processor[_Limit]):
    def admit(self, new: pb.NewRow) -> _Limit | None:
        return _limit(new, new.sampling.min_p, in_use=new.sampling.min_p > 0)

    def __call__(self, logits: Tensor, states: Sequence[_Limit], rows: Rows) -> Tensor:
        gaps = rows.column(state.temperature * np.log(state.value) for state in states)
        return logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + gaps, -torch.inf)


class TypicalP(Processor[_Limit]):
    """Keeps the tokens whose surprise is nearest to the expected one."""

    def admit(self, new: pb.NewRow) -> _Limit | None:
        asked = new.sampling
        in_use = asked.HasField("typical_p") and asked.typical_p < 1
        return _limit(new, asked.typical_p, in_use=in_use)

    def __call__(self, logits: Tensor, states: Sequence[_Limit], rows: Rows) -> Tensor:
        logprobs = _scores(logits, states, rows).log_softmax(-1)
        distances = (logprobs - (logprobs * logprobs.exp()).nansum(-1, keepdim=True)).abs_()
        ranked, order = distances.sort()
        farthest = ranked.gather(1, _last_within(logprobs.gather(1, order), states, rows))
        return logits.masked_fill_(distances > farthest, -torch.inf)
