"""The order of admission."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from outrider_router.scheduler.request import Request

MAX_OVERTAKEN = 32
ARRIVALS_PER_PRIORITY = 4096


class AdmissionOrder:
    """By arrival, but the more of a prompt is cached, the more requests it overtakes.

    It overtakes at most `MAX_OVERTAKEN`, and so only that many ever overtake it: none starves.
    A step of priority counts as `ARRIVALS_PER_PRIORITY` arrivals, so that too wears off.
    """

    def __init__(self) -> None:
        self._line: list[Request] = []
        self._places: dict[Request, tuple[float, int]] = {}
        self._arrivals = count()
        self._serials = count()

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._line)

    @property
    def first(self) -> Request | None:
        return self._line[0] if self._line else None

    def add(self, request: Request, cached_share: float) -> None:
        shift = request.priority * ARRIVALS_PER_PRIORITY - cached_share * MAX_OVERTAKEN
        self.insert(request, next(self._arrivals) + shift)

    def add_again(self, request: Request, rank: float) -> None:
        """After a turn that it had at this `rank`: behind all but those of a later priority."""
        last = next((r for r in reversed(self._line) if r.priority <= request.priority), None)
        self.insert(request, max(rank, self.rank(last)) if last else rank)

    def insert(self, request: Request, rank: float) -> None:
        """Behind those whose rank is no higher."""
        self._insert(request, (rank, next(self._serials)))

    def rank(self, request: Request) -> float:
        return self._places[request][0]

    def put_back(self, request: Request) -> None:
        """At the very front: a client is in the middle of this one's stream."""
        self._insert(request, (float("-inf"), -next(self._serials)))

    def remove(self, request: Request) -> None:
        del self._line[bisect_left(self._line, self._places[request], key=self._places.__getitem__)]
        del self._places[request]

    def _insert(self, request: Request, place: tuple[float, int]) -> None:
        self._places[request] = place
        insort(self._line, request, key=self._places.__getitem__)
