"""The waiting requests: new ones, and preempted ones."""

from collections.abc import Callable, Iterator
from itertools import chain, islice

from outrider_router.scheduler.encoder_cache import EncoderCache
from outrider_router.scheduler.fair_queue import FairQueue
from outrider_router.scheduler.lora_slots import AdapterSlots
from outrider_router.scheduler.request import Request

_LOOKAHEAD = 32  # so that a step's cost does not grow with the queue


class RequestQueue:
    """The waiting queue. A request stays in the encoder cache until its images are encoded."""

    def __init__(
        self,
        waiting: FairQueue,
        encoder_cache: EncoderCache,
        slots: AdapterSlots,
        cached_tokens: Callable[[Request], int],
    ) -> None:
        self._waiting = waiting
        self._encoder_cache = encoder_cache
        self._slots = slots
        self._cached_tokens = cached_tokens

    def __len__(self) -> int:
        return len(self._waiting) + len(self._encoder_cache)

    def __iter__(self) -> Iterator[Request]:
        return chain(self._waiting, self._encoder_cache)

    @property
    def first(self) -> Request | None:
        """The next to be admitted."""
        return self._slots.next_in(self._waiting)

    def shorter_than(self, tokens: int) -> Iterator[Request]:
        """New requests near the front that have fewer to compute, and could be admitted."""
        waiting = self._waiting
        for request in islice(waiting.heads(), _LOOKAHEAD):
            is_short = waiting.uncached_tokens(request) < tokens
            if is_short and not request.is_resumed and self._slots.allows(request):
                yield request

    def add(self, request: Request) -> None:
        cached_tokens = self._cached_tokens(request)
        if self._encoder_cache.hold(request, request.chunk_boundaries(cached_tokens)[0]):
            self._join(request, cached_tokens)

    def prepend(self, request: Request) -> None:
        self._waiting.prepend(request)

    def promote_ready(self) -> None:
        """Move those whose images are now encoded into the queue."""
        for request in self._encoder_cache.take_ready():
            self._join(request, self._cached_tokens(request))

    def pop_to_run(self, request: Request, cached_tokens: int) -> bool:
        """Remove it for admission. False if it must wait for an image that was evicted."""
        self._waiting.remove(request)
        return self._encoder_cache.hold(request, cached_tokens)

    def remove(self, request: Request) -> None:
        if request not in self._encoder_cache:
            self._waiting.remove(request)
        self._encoder_cache.release(request)

    def _join(self, request: Request, cached_tokens: int) -> None:
        if request.is_resumed:
            self._waiting.prepend(request)
        else:
            self._waiting.add(request, cached_tokens)
