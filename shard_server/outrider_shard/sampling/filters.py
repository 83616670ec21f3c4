"""Top-k, top-p, min-p and typical-p filters. Tokens tied with the last one kept stay too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.sampling import cutoff
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledRows, log_softmax


class _Threshold(NamedTuple):
    temperature: float
    value: float


def _limit(new: pb.NewRow, value: float, *, in_use: bool) -> _Threshold | None:
    temperature = new.sampling.temperature
    return _Threshold(temperature, value) if in_use and temperature > 0 else None


def _columns(limits: Sequence[_Threshold], rows: SampledRows) -> tuple[Tensor, Tensor]:
    """The temperatures and the values, each [rows, 1]."""
    both = upload(np.array(limits, np.float32), rows.device)
    return both[:, :1], both[:, 1:].contiguous()


class TopK(LogitsProcessor[_Threshold]):
    """Keeps the k likeliest tokens."""

    def new_state(self, new: pb.NewRow) -> _Threshold | None:
        return _limit(new, new.sampling.top_k, in_use=new.sampling.top_k > 0)

    def __call__(self, logits: Tensor, states: Sequence[_Threshold], rows: SampledRows) -> Tensor:
        counts = np.minimum([int(state.value) for state in states], logits.shape[1])
        best = logits.topk(int(counts.max())).values
        lowest = best.gather(1, rows.column(counts - 1, np.int64))
        return logits.masked_fill_(logits < lowest, -torch.inf)


@dataclass
class TopP(LogitsProcessor[_Threshold]):
    """Keeps the likeliest tokens whose probabilities add up to p."""

    fast_paths: FastPaths = frozenset()

    def new_state(self, new: pb.NewRow) -> _Threshold | None:
        params = new.sampling
        return _limit(new, params.top_p, in_use=params.HasField("top_p") and params.top_p < 1)

    def __call__(self, logits: Tensor, states: Sequence[_Threshold], rows: SampledRows) -> Tensor:
        temperatures, masses = _columns(states, rows)
        lowest = cutoff(logits, log_softmax(logits / temperatures).exp(), masses, self.fast_paths)
        return logits.masked_fill_(logits < lowest, -torch.inf)


class MinP(LogitsProcessor[_Threshold]):
    """Keeps the tokens that are at least p times as likely as the best."""

    def new_state(self, new: pb.NewRow) -> _Threshold | None:
        return _limit(new, new.sampling.min_p, in_use=new.sampling.min_p > 0)

    def __call__(self, logits: Tensor, states: Sequence[_Threshold], rows: SampledRows) -> Tensor:
        temperatures, shares = _columns(states, rows)
        gaps = temperatures * shares.log()
        return logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + gaps, -torch.inf)


@dataclass
class TypicalP(LogitsProcessor[_Threshold]):
    """Keeps the tokens whose surprise is nearest to the expected one."""

    fast_paths: FastPaths = frozenset()

    def new_state(self, new: pb.NewRow) -> _Threshold | None:
        params = new.sampling
        in_use = params.HasField("typical_p") and params.typical_p < 1
        return _limit(new, params.typical_p, in_use=in_use)

    def __call__(self, logits: Tensor, states: Sequence[_Threshold], rows: SampledRows) -> Tensor:
        temperatures, masses = _columns(states, rows)
        logprobs = log_softmax(logits / temperatures)
        probabilities = logprobs.exp()
        # The order of this sum depends on the number of rows. In float64 that hardly ever shows.
        expected = (logprobs * probabilities).nansum(-1, keepdim=True, dtype=torch.float64)
        closeness = (logprobs - expected.float()).abs_().neg_()
        lowest = cutoff(closeness, probabilities, masses, self.fast_paths)
        return logits.masked_fill_(closeness < lowest, -torch.inf)
