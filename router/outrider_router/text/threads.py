"""The threads for work that grows with a request's size, and so must stay off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


class TextThreads:
    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "validate")

    async def run(self, work: Callable[[], _Result], characters: int = 0) -> _Result:
        """`characters` is the length of the text that `work` tokenizes."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)
