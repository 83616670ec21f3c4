"""The cost model of speculative decoding: measured at warm-up, and corrected by real steps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb

_LEARNING_RATE = 0.15
_LARGEST_ERROR = 0.3  # as a logarithm; more is rather a hiccup of the host


class DraftBatch(NamedTuple):
    """What the time of a decode pass depends on."""

    rows: int
    unshared_keys: int = 0
    shared_keys: int = 0
    host_waits: bool = False


class PassEstimate(NamedTuple):
    """The predicted time of a pass with so many draft tokens a row."""

    draft_tokens: int
    pass_seconds: float
    uncorrected_seconds: float
    kind: tuple[int, int]  # passes of a kind share a correction


class DraftCosts:
    """Predicts the time of a pass for each number of draft tokens."""

    def __init__(self, measured: Sequence[pb.DraftCost], step_costs: pb.StepCosts | None) -> None:
        self._measured = sorted(measured, key=lambda cost: cost.draft_tokens)
        self.max_drafts = max((cost.draft_tokens for cost in measured), default=0)
        self.max_rows = max((cost.rows[-1] for cost in measured), default=0)
        self.beside_prefill = {cost.draft_tokens for cost in measured if cost.beside_prefill}
        self._step_costs = step_costs or pb.StepCosts()
        self._corrections: dict[tuple[int, int], float] = defaultdict(float)  # logarithms
        self._last: tuple[PassEstimate, float] | None = None

    def estimates(self, batch: DraftBatch, max_drafts: int) -> list[PassEstimate]:
        """For each number of drafts on offer, rising from 0."""
        return [
            self._estimate(cost, batch)
            for cost in self._measured
            if cost.draft_tokens <= max_drafts and batch.rows <= cost.rows[-1]
        ]

    def note(self, estimate: PassEstimate | None, pass_seconds: float) -> None:
        """Call it for every step. A host's speed drifts, so only neighbours are compared."""
        last, self._last = self._last, None
        if estimate is None or pass_seconds <= 0:
            return
        self._last = (estimate, pass_seconds)
        if last is None or last[0].draft_tokens == estimate.draft_tokens:
            return
        error = self._error(*self._last) - self._error(*last)
        change = _LEARNING_RATE * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        for one, sign in ((estimate, 1), (last[0], -1)):
            if one.draft_tokens:
                self._corrections[one.kind] += sign * change

    def _error(self, estimate: PassEstimate, seconds: float) -> float:
        return math.log(seconds / estimate.uncorrected_seconds) - self._corrections[estimate.kind]

    def _estimate(self, cost: pb.DraftCost, batch: DraftBatch) -> PassEstimate:
        step_costs, drafts = self._step_costs, cost.draft_tokens
        unshared = step_costs.decode_key_seconds + drafts * step_costs.prefill_key_seconds
        shared = unshared if drafts else step_costs.shared_key_seconds  # verifying shares no prefix
        seconds = float(np.interp(batch.rows, cost.rows, cost.seconds))
        seconds += batch.unshared_keys * unshared + batch.shared_keys * shared
        seconds += window_seconds(step_costs, batch.rows, batch.unshared_keys + batch.shared_keys)
        seconds += batch.host_waits * cost.host_wait_seconds
        kind = (drafts, (batch.rows - 1).bit_length())
        return PassEstimate(drafts, seconds * math.exp(self._corrections[kind]), seconds, kind)


def window_seconds(costs: pb.StepCosts, rows: int, keys: int) -> float:
    """What sliding-window layers take in a decode pass of `rows` that have `keys` in all."""
    return min(keys, rows * costs.window_tokens) * costs.window_key_seconds
