"""Limits how many different LoRA adapters a batch uses."""

from collections import Counter
from itertools import islice

from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.request import Request

MAX_PASSING = 64
_LOOKAHEAD = 128  # queued requests, so that a step's cost does not grow with the queue


class AdapterSlots:
    """Counts adapter slots. While the head of the queue waits for one, others may pass it.

    Those with an adapter keep their slots busy, so only `MAX_PASSING` of them do: none starves.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._rows: Counter[str] = Counter()
        self._blocked: Request | None = None
        self._passed = 0

    def next_in(self, request_queue: FairQueue) -> Request | None:
        first = request_queue.first
        if first is None or self._has_room(first):
            self._blocked = None
            return first
        if first is not self._blocked:
            self._blocked, self._passed = first, 0
        return next(filter(self._may_pass, islice(request_queue.heads(), _LOOKAHEAD)), None)

    def allows(self, request: Request) -> bool:
        """Whether it may be admitted out of its turn."""
        return self._has_room(request) if self._blocked is None else self._may_pass(request)

    def take(self, request: Request) -> None:
        if request.adapter:
            self._rows[request.adapter] += 1
            self._passed += 1

    def release(self, request: Request) -> None:
        if request.adapter:
            self._rows[request.adapter] -= 1
            if not self._rows[request.adapter]:
                del self._rows[request.adapter]

    def _has_room(self, request: Request) -> bool:
        return not request.adapter or request.adapter in self._rows or len(self._rows) < self._count

    def _may_pass(self, request: Request) -> bool:
        return not request.adapter or (self._has_room(request) and self._passed < MAX_PASSING)
