"""The threads for work that grows with a request's size, and so must stay off the event loop."""

import asyncio
import sys
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

from outrider_router.errors import OverloadedError

_Result = TypeVar("_Result")

# The size of the body of the request at hand, which stands for the size of any work on it.
body_bytes: ContextVar[int] = ContextVar("body_bytes", default=0)

_LANE_LIMITS = (4 << 10, 32 << 10, 256 << 10)  # the last lane takes all that is larger
_MOST_QUEUED_IN_LAST_LANE = 128 << 20


class TieredThreadPool:
    """Work queues in lanes by its size, so it never waits behind work that is far larger.

    The lane for the smallest has `count` threads. The others have one each, which bounds the
    memory and the cores that large requests can take.
    """

    def __init__(self, count: int) -> None:
        counts = [count] + [1] * len(_LANE_LIMITS)
        self._lanes = [ThreadPoolExecutor(threads, "validate") for threads in counts]
        self._queued = 0  # the sizes of the work in the last lane
        # After each system call, the event loop waits this long for a busy thread's GIL.
        sys.setswitchinterval(0.0005)

    async def run(
        self, work: Callable[[], _Result], characters: int = 0, *, may_refuse: bool = True
    ) -> _Result:
        """`characters` is the length of the text that `work` reads or writes."""
        size = max(characters, body_bytes.get())
        lane = self._lanes[bisect_left(_LANE_LIMITS, size)]
        counted = size if may_refuse and lane is self._lanes[-1] else 0
        if counted and self._queued >= _MOST_QUEUED_IN_LAST_LANE:
            raise OverloadedError("too many large requests are waiting to be tokenized")
        self._queued += counted
        try:
            return await asyncio.get_running_loop().run_in_executor(lane, work)
        finally:
            self._queued -= counted
