"""The time of a pass with so many drafts: as measured at warm-up, and corrected by real steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb

_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.3  # as a logarithm; more is rather a hiccup of the host


class DraftBatch(NamedTuple):
    rows: int
    own_keys: int = 0
    shared_keys: int = 0
    has_features: bool = False


class Forecast(NamedTuple):
    draft_tokens: int
    pass_seconds: float
    uncorrected_seconds: float
    kind: tuple[int, int]  # passes of a kind share a correction


class DraftCosts:
    def __init__(self, measured: Sequence[pb.DraftCost], terms: pb.StepCosts | None) -> None:
        self._measured = sorted(measured, key=lambda cost: cost.draft_tokens)
        self._terms = terms or pb.StepCosts()
        self._corrections: dict[tuple[int, int], float] = defaultdict(float)  # logarithms
        self._last: tuple[Forecast, float] | None = None

    def forecasts(self, batch: DraftBatch, most_drafts: int) -> list[Forecast]:
        """For each number of drafts on offer, rising from 0."""
        return [
            self._forecast(cost, batch)
            for cost in self._measured
            if cost.draft_tokens <= most_drafts and batch.rows <= cost.rows[-1]
        ]

    def note(self, forecast: Forecast | None, pass_seconds: float) -> None:
        """Call it for every step. A host's speed drifts, so only neighbours are compared."""
        last, self._last = self._last, None
        if forecast is None or pass_seconds <= 0:
            return
        self._last = (forecast, pass_seconds)
        if last is None or last[0].draft_tokens == forecast.draft_tokens:
            return
        error = self._error(*self._last) - self._error(*last)
        change = _LEARNING_RATE * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        for one, sign in ((forecast, 1), (last[0], -1)):
            if one.draft_tokens:
                self._corrections[one.kind] += sign * change

    def _error(self, forecast: Forecast, seconds: float) -> float:
        return math.log(seconds / forecast.uncorrected_seconds) - self._corrections[forecast.kind]

    def _forecast(self, cost: pb.DraftCost, batch: DraftBatch) -> Forecast:
        terms, drafts = self._terms, cost.draft_tokens
        own = terms.decode_key_seconds + drafts * terms.prefill_key_seconds
        shared = own if drafts else terms.shared_key_seconds  # checking shares no prefix
        seconds = float(np.interp(batch.rows, cost.rows, cost.seconds))
        seconds += batch.own_keys * own + batch.shared_keys * shared
        seconds += batch.has_features * cost.feature_seconds
        kind = (drafts, (batch.rows - 1).bit_length())
        return Forecast(drafts, seconds * math.exp(self._corrections[kind]), seconds, kind)
