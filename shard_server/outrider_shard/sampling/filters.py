"""Top-k, top-p, min-p and typical-p filters. Tokens tied with the last one kept stay too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.sampling import TruncationSettings, cutoff, truncate
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.base import LogitsProcessor, SampledLines, TableProcessor, log_softmax


class Truncation(TableProcessor):
    """Top-k, top-p and min-p, in that order.

    They keep the k likeliest tokens, the likeliest whose probabilities add up to p, and those that
    are at least p times as likely as the best.
    """

    def __init__(self, model: LoadedModel, max_rows: int) -> None:
        super().__init__(max_rows, len(TruncationSettings._fields), model.device)
        self._vocab_size = model.traits.vocab_size
        self._fast_paths = model.backend.fast_paths

    def new_state(self, new: pb.NewRow) -> TruncationSettings | None:
        params = new.sampling
        if not (temperature := params.temperature):
            return None
        settings = TruncationSettings(
            temperature,
            params.top_k if params.top_k < self._vocab_size else 0,
            params.top_p if params.HasField("top_p") else 1,
            temperature * math.log(params.min_p) if params.min_p > 0 else -math.inf,
        )
        return None if settings == TruncationSettings(temperature) else settings

    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        truncate(logits, rows, self._table, self._fast_paths)


class _TypicalRow(NamedTuple):
    temperature: float
    mass: float


@dataclass
class TypicalP(LogitsProcessor[_TypicalRow]):
    """Keeps the tokens whose surprise is nearest to the expected one."""

    fast_paths: FastPaths = frozenset()

    def new_state(self, new: pb.NewRow) -> _TypicalRow | None:
        params = new.sampling
        in_use = params.temperature > 0 and params.HasField("typical_p") and params.typical_p < 1
        return _TypicalRow(params.temperature, params.typical_p) if in_use else None

    def __call__(
        self, logits: Tensor, states: Sequence[_TypicalRow], lines: SampledLines
    ) -> Tensor:
        both = upload(np.array(states, np.float32), lines.device)
        temperatures, masses = both[:, :1], both[:, 1:].contiguous()
        logprobs = log_softmax(logits / temperatures)
        probabilities = logprobs.exp()
        # The order of this sum depends on the number of rows. In float64 that hardly ever shows.
        expected = (logprobs * probabilities).nansum(-1, keepdim=True, dtype=torch.float64)
        closeness = (logprobs - expected.float()).abs_().neg_()
        lowest = cutoff(closeness, probabilities, masses, self.fast_paths)
        return logits.masked_fill_(closeness < lowest, -torch.inf)
