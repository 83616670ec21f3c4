"""--max-concurrent-requests, counted over all the API workers."""

import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from outrider_router.errors import InvalidRequestError, OverloadedError
from outrider_router.telemetry.request_context import current_request_context
from outrider_runtime.config import USUAL_REQUESTS

BYTES_PER_PROCESS = 16
# Any admitted request may have so many outputs. Those beyond them have a common limit, which
# bounds the router's memory: that of so many requests with the most that one may have.
_FREE_OUTPUTS = 8
_WIDEST_REQUESTS = 8


class RequestLimiter:
    """An HTTP request counts once, however many prompts, choices or instances it has.

    Each process has counts of its own in a file that all have mapped, so none needs a lock.
    """

    def __init__(self, limit: int, fd: int | None = None, index: int = 0) -> None:
        self._limit = limit
        self._max_outputs = max(limit, USUAL_REQUESTS)
        memory = bytearray(BYTES_PER_PROCESS) if fd is None else mmap.mmap(fd, 0)
        counts = memoryview(memory).cast("q")
        self._requests, self._extra_outputs = counts[::2], counts[1::2]
        self._index = index
        self._outputs: Counter[int] = Counter()  # by the id of a `RequestContext`

    @contextmanager
    def count_request(self, outputs: int = 1) -> Iterator[None]:
        """Counts work for the current HTTP request. Outside one, each call is a request."""
        context, limit = current_request_context(), self._max_outputs
        if (total := self._outputs[id(context)] + outputs) > limit:
            raise InvalidRequestError(f"the request asks for {total} outputs; the limit is {limit}")
        self._add(id(context), outputs)
        try:
            if total == outputs and sum(self._requests) > self._limit:
                raise OverloadedError(f"the server is at its limit of {self._limit} requests")
            if total > _FREE_OUTPUTS and sum(self._extra_outputs) > _WIDEST_REQUESTS * limit:
                raise OverloadedError(
                    f"the server is at its limit for requests with over {_FREE_OUTPUTS} outputs"
                )
            yield
        finally:
            self._add(id(context), -outputs)

    def _add(self, key: int, outputs: int) -> None:
        before = self._outputs.pop(key, 0)
        if after := before + outputs:
            self._outputs[key] = after
        self._requests[self._index] = len(self._outputs)
        self._extra_outputs[self._index] += max(after, _FREE_OUTPUTS) - max(before, _FREE_OUTPUTS)
