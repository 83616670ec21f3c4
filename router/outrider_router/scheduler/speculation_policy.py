"""Adaptive speculative decoding: how many tokens to draft in a pass, down to none."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.speculation_costs import DraftBatch, DraftCosts, PassEstimate

_ROW_MEMORY = 0.85  # the share of a request's record that outlasts a pass
_COMMON_MEMORY = 0.98  # the same for the record of all requests, in a pass of one row
_COMMON_WEIGHT = 2  # in trials: what that record counts for in a request's
_FIRST_RATE = 0.5  # before any draft was tried
_MIN_RATE = 0.01
_MIN_GAIN = 1.05  # the costs are no more exact than this
_CERTAIN_GAIN = 1.5  # in both tokens a pass and speed: passes without drafts need no trial
_PROBING_SHARE = 0.01  # of the time, lost to passes that try what seems the worse choice


@dataclass(slots=True)
class DraftRecord:
    """A request's recent acceptance. A pass tries its drafts in turn until one is rejected."""

    host_waits: bool = False  # as in `pb.DraftCost.host_wait_seconds`
    accepted: float = 0
    tried: float = 0

    @classmethod
    def of(cls, sampling: pb.Sampling) -> "DraftRecord":
        has_rules = sampling.HasField("thinking_budget") or sampling.HasField("watermark")
        return cls(has_rules or bool(sampling.grammar or sampling.banned_sequences))

    def add(self, drafted: int, accepted: Sequence[int]) -> None:
        """`accepted` has a count for each pass."""
        for count in accepted:
            self.accepted = self.accepted * _ROW_MEMORY + count
            self.tried = self.tried * _ROW_MEMORY + min(count + 1, drafted)


class CommonRecord:
    """The recent acceptance of all requests' drafts, by position: a head's later ones are worse.

    A position that was seldom tried of late is taken to be like the one before it, so a length
    that once did badly is tried again.
    """

    def __init__(self, max_drafts: int) -> None:
        self._accepted, self._tried = [0.0] * max_drafts, [0.0] * max_drafts
        self._rates = np.full(max_drafts, _FIRST_RATE)  # given that the drafts before were right
        self._mean_rate = _FIRST_RATE

    def add(self, drafted: int, accepted: list[int]) -> None:
        """`accepted` has a count for each row and pass of a step."""
        memory, left = _COMMON_MEMORY ** math.sqrt(len(accepted)), len(accepted)
        rate = self._mean_rate
        for position in range(len(self._rates)):
            tried = left if position < drafted else 0
            left = tried and tried - accepted.count(position)
            self._tried[position] = self._tried[position] * memory + tried
            self._accepted[position] = self._accepted[position] * memory + left
            rate = (self._accepted[position] + rate) / (self._tried[position] + 1)
            self._rates[position] = rate
        self._mean_rate = (sum(self._accepted) + _FIRST_RATE) / (sum(self._tried) + 1)

    def yields(self, records: Collection[DraftRecord]) -> list[float]:
        """The tokens that a pass gives one of these rows on average, by its number of drafts."""
        mean = self._mean_rate
        leads = [(r.accepted - mean * r.tried) / (r.tried + _COMMON_WEIGHT) for r in records]
        rates = np.add.outer(leads, self._rates).clip(_MIN_RATE, 1)
        return [1.0, *(1 + rates.cumprod(1).sum(0).cumsum() / len(records)).tolist()]


class ChunkCosts(NamedTuple):
    """What decoding costs in a step that also prefills, and so is bound by arithmetic."""

    token_seconds: float  # of a token in the GEMMs
    free_tokens: float  # so many more would fit a decode pass at no cost
    rows_seconds: float  # what one token for each row adds
    max_lost_seconds: float  # that drafts may take from the prompts, net of the work that they save


class DraftPolicy:
    """Chooses the fastest draft length, given each request's recent acceptance rate."""

    def __init__(self, costs: DraftCosts) -> None:
        self.costs = costs
        self.common = CommonRecord(costs.max_drafts)
        self._probing_seconds = 0.0  # saved up
        self._probes = 0

    def choose(
        self, records: Collection[DraftRecord], unshared_keys: int, shared_keys: int, most: int
    ) -> PassEstimate | None:
        """For a pass over these rows, with at most `most` drafts. None if there is no choice."""
        offered = self._offered(records, unshared_keys, shared_keys, most)
        if len(offered) < 2:
            return None
        (plain, *drafting), yields = offered, self.common.yields(records)

        def speed(one: PassEstimate) -> float:
            return yields[one.draft_tokens] / one.pass_seconds

        best, other = max(drafting, key=speed), plain
        if speed(best) < _MIN_GAIN * speed(plain):
            best, other = plain, drafting[0]
        elif self._probes % 2 and best is not drafting[-1]:
            other = drafting[drafting.index(best) + 1]
        # Trying the other now and then keeps the rates and the costs up to date. One that is far
        # slower is tried less often than its share allows: no small error could make it the best.
        self._probing_seconds += _PROBING_SHARE * best.pass_seconds
        slowdown = max(speed(best) / speed(other), _MIN_GAIN)
        if self._probing_seconds < (slowdown - 1) * other.pass_seconds:
            return best
        self._probing_seconds, self._probes = 0, self._probes + 1
        is_certain = min(slowdown, yields[best.draft_tokens]) > _CERTAIN_GAIN
        return best if other is plain and is_certain else other

    def choose_beside_chunks(
        self,
        records: Collection[DraftRecord],
        unshared_keys: int,
        shared_keys: int,
        most: int,
        chunk: ChunkCosts,
    ) -> tuple[int, float]:
        """As `choose`, for a step that also prefills: the length, and the time that it adds.

        An accepted draft saves the time that a later step of decoding alone would spend on it.
        """
        offered = self._offered(records, unshared_keys, shared_keys, most)
        if len(offered) < 2:
            return 0, 0
        (plain, *drafting), yields = offered, self.common.yields(records)
        token_seconds = min(one.pass_seconds / yields[one.draft_tokens] for one in offered)
        best, best_gain = (0, 0.0), 0.0
        for one in (one for one in drafting if one.draft_tokens in self.costs.beside_prefill):
            count, accepted = one.draft_tokens, yields[one.draft_tokens] - 1
            added = one.pass_seconds - plain.pass_seconds
            added += min(count * len(records), chunk.free_tokens) * chunk.token_seconds
            gain = accepted * token_seconds - _MIN_GAIN * added
            if gain > best_gain and added - accepted * chunk.rows_seconds <= chunk.max_lost_seconds:
                best, best_gain = (count, max(added, 0)), gain
        return best

    def _offered(
        self, records: Collection[DraftRecord], unshared_keys: int, shared_keys: int, most: int
    ) -> list[PassEstimate]:
        host_waits = any(record.host_waits for record in records)
        batch = DraftBatch(len(records), unshared_keys, shared_keys, host_waits)
        return self.costs.estimates(batch, most)
