"""How many tokens to draft in a pass: as many as pay, down to none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb

_ROW_MEMORY = 0.85  # the share of a request's record that outlasts a pass
_COMMON_MEMORY = 0.97  # the same for the record of all requests
_COMMON_WEIGHT = 2  # in trials: what that record counts for in a request's
_LEAST_GAIN = 1.03  # the costs are no more exact than this
_PROBING_SHARE = 0.01  # of the time, for drafts that only find out whether drafting pays again
_WITHOUT_FEATURES = {"temperature", "seed", "choice_index"}


@dataclass(slots=True)
class DraftRecord:
    """How recent drafts have fared. A pass's drafts are tried in turn until one fails."""

    has_features: bool = False
    accepted: float = 0
    tried: float = 0

    @classmethod
    def of(cls, sampling: pb.Sampling) -> "DraftRecord":
        return cls(any(field.name not in _WITHOUT_FEATURES for field, _ in sampling.ListFields()))

    def add(self, drafted: int, accepted: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.tried = self.tried * memory + min(accepted + 1, drafted)


class Draft(NamedTuple):
    tokens: int
    pass_seconds: float


class DraftPolicy:
    """Takes each draft to be accepted with its request's recent rate."""

    def __init__(self, costs: Sequence[pb.DraftCost], step_costs: pb.StepCosts | None) -> None:
        self._costs = sorted(costs, key=lambda cost: cost.draft_tokens)
        self._step_costs = step_costs or pb.StepCosts()
        self._common = DraftRecord(accepted=1, tried=2)
        self._probing_seconds = 0.0  # saved up

    def choose(
        self, records: Collection[DraftRecord], own_keys: int, shared_keys: int, most: int
    ) -> Draft | None:
        """For a pass over these rows, with at most `most` drafts. None is no drafts."""
        rows = len(records)
        offered = [c for c in self._costs if c.draft_tokens <= most and rows <= c.rows[-1]]
        if len(offered) < 2:
            return None
        has_features = any(record.has_features for record in records)
        plain, *drafts = (
            Draft(cost.draft_tokens, self._seconds(cost, rows, own_keys, shared_keys, has_features))
            for cost in offered
        )
        common = _COMMON_WEIGHT * self._common.accepted / self._common.tried
        rates = np.array([(r.accepted + common) / (r.tried + _COMMON_WEIGHT) for r in records])
        yields = (rates[:, None] ** np.arange(drafts[-1].tokens + 1)).mean(0).cumsum()

        best = max(drafts, key=lambda draft: yields[draft.tokens] / draft.pass_seconds)
        if yields[best.tokens] * plain.pass_seconds >= _LEAST_GAIN * best.pass_seconds:
            return best
        probe = drafts[0]
        lost_seconds = probe.pass_seconds - yields[probe.tokens] * plain.pass_seconds
        self._probing_seconds += _PROBING_SHARE * plain.pass_seconds
        if self._probing_seconds < max(lost_seconds, (_LEAST_GAIN - 1) * plain.pass_seconds):
            return None
        self._probing_seconds = 0
        return probe

    def note(self, record: DraftRecord, drafted: int, accepted: Sequence[int]) -> None:
        """`accepted` has a count for each pass."""
        for count in accepted:
            record.add(drafted, count, _ROW_MEMORY)
            self._common.add(drafted, count, _COMMON_MEMORY)

    def _seconds(
        self, cost: pb.DraftCost, rows: int, own_keys: int, shared_keys: int, has_features: bool
    ) -> float:
        terms, drafts = self._step_costs, cost.draft_tokens
        own = terms.decode_key_seconds + drafts * terms.prefill_key_seconds
        shared = own if drafts else terms.shared_key_seconds  # checking shares no prefix
        bare = float(np.interp(rows, cost.rows, cost.seconds))
        return bare + own_keys * own + shared_keys * shared + has_features * cost.feature_seconds
