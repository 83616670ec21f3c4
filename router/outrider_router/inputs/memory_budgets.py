"""The bytes that unfinished requests hold, counted over all the API workers."""

import mmap

BYTES_PER_PROCESS = 40


class MemoryBudget:
    """Counts one kind of memory. Call it on the event loop. Each user has its own limit."""

    def __init__(self) -> None:
        self.share(memoryview(bytearray(8)).cast("q"), 0, 1)

    def share(self, counts: memoryview, index: int, scale: int) -> None:
        """`counts` has a number for each process, which only that one writes."""
        self._counts, self._index, self._scale = counts, index, scale

    def add(self, size_bytes: int) -> None:
        """A negative size gives them back."""
        self._counts[self._index] += size_bytes

    def is_over(self, limit_bytes: int, more_bytes: int = 0) -> bool:
        return sum(self._counts) + more_bytes > limit_bytes * self._scale


BODIES = MemoryBudget()
WAITING_TEXTS = MemoryBudget()
TOKENIZE_RESPONSES = MemoryBudget()
FETCHED_IMAGES = MemoryBudget()
UPLOADS = MemoryBudget()


def share_budgets(fd: int, index: int, scale: int) -> None:
    """Before any request. The file has `BYTES_PER_PROCESS` for each. Limits grow by `scale`."""
    counts = memoryview(mmap.mmap(fd, 0)).cast("q")
    budgets = (BODIES, WAITING_TEXTS, TOKENIZE_RESPONSES, FETCHED_IMAGES, UPLOADS)
    for number, budget in enumerate(budgets):
        budget.share(counts[number :: len(budgets)], index, scale)
