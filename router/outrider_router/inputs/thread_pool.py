"""The threads for tokenizing and other work that grows with a request's size."""

import asyncio
import sys
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

from outrider_router.errors import OverloadedError
from outrider_router.inputs.memory_budgets import WAITING_TEXTS

_Result = TypeVar("_Result")

# The size of the body of the request at hand, which stands for the size of any work on it.
body_bytes: ContextVar[int] = ContextVar("body_bytes", default=0)

_TIER_LIMITS = (4 << 10, 32 << 10, 256 << 10)  # the last tier takes all that is larger
_MAX_QUEUED_IN_LAST_TIER = 128 << 20


class TieredThreadPool:
    """A thread pool for each tier of size, so that a task never waits behind a far larger one.

    The tier for the smallest has `count` threads. The others have one each, which bounds the
    memory and the cores that large requests can take.
    """

    def __init__(self, count: int) -> None:
        counts = [count] + [1] * len(_TIER_LIMITS)
        self._tiers = [ThreadPoolExecutor(threads, "validate") for threads in counts]
        # After each system call, the event loop waits this long for a busy thread's GIL.
        sys.setswitchinterval(0.0005)

    async def run(
        self, function: Callable[[], _Result], characters: int = 0, *, may_refuse: bool = True
    ) -> _Result:
        """`characters` is the length of the text that `function` reads or writes."""
        size = max(characters, body_bytes.get())
        tier = self._tiers[bisect_left(_TIER_LIMITS, size)]
        counted = size if may_refuse and tier is self._tiers[-1] else 0
        if counted and WAITING_TEXTS.is_over(_MAX_QUEUED_IN_LAST_TIER, 1):
            raise OverloadedError("too many large requests are waiting to be tokenized")
        WAITING_TEXTS.add(counted)
        try:
            return await asyncio.get_running_loop().run_in_executor(tier, function)
        finally:
            WAITING_TEXTS.add(-counted)
