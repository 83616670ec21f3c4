"""The order of admission."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from outrider_router.scheduling.request import Request

MAX_OVERTAKEN = 32
ARRIVALS_PER_PRIORITY = 4096


class WaitingLine:
    """By arrival, but the more of a prompt is cached, the more requests it overtakes.

    It overtakes at most `MAX_OVERTAKEN`, and so only that many ever overtake it: none starves.
    A step of priority counts as `ARRIVALS_PER_PRIORITY` arrivals, so that too wears off.
    """

    def __init__(self) -> None:
        self._line: list[Request] = []
        self._places: dict[Request, tuple[float, int]] = {}
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._line)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._line)

    @property
    def first(self) -> Request | None:
        return self._line[0] if self._line else None

    def add(self, request: Request, cached_share: float) -> None:
        arrival = next(self._arrivals)
        shift = request.priority * ARRIVALS_PER_PRIORITY - cached_share * MAX_OVERTAKEN
        self._insert(request, (arrival + shift, arrival))

    def put_back(self, request: Request) -> None:
        """At the very front: a client is in the middle of this one's stream."""
        self._insert(request, (float("-inf"), -next(self._arrivals)))

    def remove(self, request: Request) -> None:
        del self._line[bisect_left(self._line, self._places[request], key=self._places.__getitem__)]
        del self._places[request]

    def _insert(self, request: Request, place: tuple[float, int]) -> None:
        self._places[request] = place
        insort(self._line, request, key=self._places.__getitem__)
