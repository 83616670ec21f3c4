"""Graphs for a few sizes, most of which may be captured after start-up."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable
from typing import Generic, TypeVar

Captured = TypeVar("Captured")


class GraphsBySize(ABC, Generic[Captured]):
    """A batch is padded to the next size.

    A size that is missing is captured when a batch needs it. It is never replaced by a larger one,
    so no result depends on how far the captures have come.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        self._sizes = sorted(sizes)
        self._max_size = max(self._sizes, default=0)
        self._captured: dict[int, Captured] = {}

    def capture_next(self) -> bool:
        """Captures the largest size that is missing. False if none is."""
        size = max(set(self._sizes) - self._captured.keys(), default=None)
        if size is not None:
            self._at_least(size)
        return size is not None

    def _capture_at_start(self, *, defers: bool) -> None:
        """The largest makes the memory pool, and a first request needs the smallest."""
        largest_first = self._sizes[::-1]
        for size in largest_first[:1] + largest_first[-1:] if defers else largest_first:
            self._at_least(size)

    def _at_least(self, count: int) -> tuple[int, Captured]:
        size = self._sizes[bisect_left(self._sizes, count)]
        if size not in self._captured:
            self._captured[size] = self._capture(size)
        return size, self._captured[size]

    @abstractmethod
    def _capture(self, size: int) -> Captured:
        """It may come between any two passes, so it must change no row but the padding."""
