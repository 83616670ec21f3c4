"""Adaptive speculative decoding: how many tokens to draft in a pass, down to none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.speculation_costs import DraftBatch, DraftCosts, PassEstimate

_ROW_MEMORY = 0.85  # the share of a request's record that outlasts a pass
_COMMON_MEMORY = 0.97  # the same for the record of all requests
_COMMON_WEIGHT = 2  # in trials: what that record counts for in a request's
_MIN_GAIN = 1.05  # the costs are no more exact than this
_PROBING_SHARE = 0.01  # of the time, lost to passes that try what seems the worse choice
_WITHOUT_FEATURES = {"temperature", "seed", "choice_index"}


@dataclass(slots=True)
class DraftRecord:
    """The recent acceptance of drafts. A pass tries its drafts in turn until one is rejected."""

    has_features: bool = False
    accepted: float = 0
    tried: float = 0

    @classmethod
    def of(cls, sampling: pb.Sampling) -> "DraftRecord":
        return cls(any(field.name not in _WITHOUT_FEATURES for field, _ in sampling.ListFields()))

    def add(self, drafted: int, accepted: int, memory: float) -> None:
        self.accepted = self.accepted * memory + accepted
        self.tried = self.tried * memory + min(accepted + 1, drafted)


class DraftPolicy:
    """Chooses the fastest draft length, given each request's recent acceptance rate."""

    def __init__(self, costs: DraftCosts) -> None:
        self.costs = costs
        self._common = DraftRecord(accepted=1, tried=2)
        self._probing_seconds = 0.0  # saved up
        self._probes = 0

    def choose(
        self, records: Collection[DraftRecord], unshared_keys: int, shared_keys: int, most: int
    ) -> PassEstimate | None:
        """For a pass over these rows, with at most `most` drafts. None if there is no choice."""
        has_features = any(record.has_features for record in records)
        offered = self.costs.estimates(
            DraftBatch(len(records), unshared_keys, shared_keys, has_features), most
        )
        if len(offered) < 2:
            return None
        plain, *drafting = offered
        common = _COMMON_WEIGHT * self._common.accepted / self._common.tried
        rates = np.array([(r.accepted + common) / (r.tried + _COMMON_WEIGHT) for r in records])
        yields = (rates[:, None] ** np.arange(offered[-1].draft_tokens + 1)).mean(0).cumsum()

        def speed(one: PassEstimate) -> float:
            return float(yields[one.draft_tokens] / one.pass_seconds)

        best, other = max(drafting, key=speed), plain
        if speed(best) < _MIN_GAIN * speed(plain):
            best, other = plain, drafting[0]
        elif self._probes % 2 and best is not drafting[-1]:
            other = drafting[drafting.index(best) + 1]
        # Trying the other now and then keeps the rates and the costs up to date.
        self._probing_seconds += _PROBING_SHARE * best.pass_seconds
        lost_share = max(1 - speed(other) / speed(best), _MIN_GAIN - 1)
        if self._probing_seconds < lost_share * other.pass_seconds:
            return best
        self._probing_seconds, self._probes = 0, self._probes + 1
        return other

    def note(self, record: DraftRecord, drafted: int, accepted: Sequence[int]) -> None:
        """`accepted` has a count for each pass."""
        for count in accepted:
            record.add(drafted, count, _ROW_MEMORY)
            self._common.add(drafted, count, _COMMON_MEMORY)
