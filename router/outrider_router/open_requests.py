"""The cap on requests, over all the processes that take them."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from outrider_router.errors import InvalidRequestError, OverloadedError


class OpenRequests:
    """Each process has a count of its own in a file that all have mapped, so none needs a lock."""

    def __init__(self, limit: int, fd: int | None = None, index: int = 0) -> None:
        self._limit = limit
        self._counts = memoryview(bytearray(8) if fd is None else mmap.mmap(fd, 0)).cast("q")
        self._index = index

    @contextmanager
    def counted(self, count: int = 1) -> Iterator[None]:
        limit = self._limit
        if count > limit:
            raise InvalidRequestError(f"the request asks for {count} outputs; the limit is {limit}")
        self._counts[self._index] += count
        try:
            if sum(self._counts) > limit:
                raise OverloadedError(f"the server is at its limit of {limit} requests")
            yield
        finally:
            self._counts[self._index] -= count
