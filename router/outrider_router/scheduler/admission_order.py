"""The order of admission: first come, first served, shifted by priority and prefix cache hits."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from outrider_router.scheduler.request import Request

MAX_OVERTAKEN = 32
ARRIVALS_PER_PRIORITY = 4096


class AdmissionOrder:
    """A sorted queue. The more of a prompt is cached, the more earlier arrivals it overtakes.

    It overtakes at most `MAX_OVERTAKEN`, and so only that many ever overtake it: none starves.
    A step of priority counts as `ARRIVALS_PER_PRIORITY` arrivals, so its effect is bounded too.
    """

    def __init__(self) -> None:
        self._queue: list[Request] = []
        self._keys: dict[Request, tuple[float, int]] = {}
        self._arrivals = count()
        self._serials = count()

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._queue)

    @property
    def first(self) -> Request | None:
        return self._queue[0] if self._queue else None

    def add(self, request: Request, cached_share: float) -> None:
        shift = request.priority * ARRIVALS_PER_PRIORITY - cached_share * MAX_OVERTAKEN
        self.insert(request, next(self._arrivals) + shift)

    def add_again(self, request: Request, rank: float) -> None:
        """After a turn that it had at this `rank`: behind all but those of a later priority."""
        last = next((r for r in reversed(self._queue) if r.priority <= request.priority), None)
        self.insert(request, max(rank, self.rank(last)) if last else rank)

    def insert(self, request: Request, rank: float) -> None:
        """Insert it behind those whose rank is no higher."""
        self._insert(request, (rank, next(self._serials)))

    def rank(self, request: Request) -> float:
        return self._keys[request][0]

    def prepend(self, request: Request) -> None:
        """At the very front: its client is in the middle of a stream."""
        self._insert(request, (float("-inf"), -next(self._serials)))

    def remove(self, request: Request) -> None:
        del self._queue[bisect_left(self._queue, self._keys[request], key=self._keys.__getitem__)]
        del self._keys[request]

    def _insert(self, request: Request, key: tuple[float, int]) -> None:
        self._keys[request] = key
        insort(self._queue, request, key=self._keys.__getitem__)
