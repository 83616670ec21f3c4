"""One cache group's share of a memory that is cut into runs."""

from collections.abc import Sequence
from typing import Protocol

from outrider_proto import generate_pb2 as pb


class ResizablePool(Protocol):
    """Pages that are free, cached or held, and whose number can change between steps."""

    @property
    def page_count(self) -> int: ...

    @property
    def free_count(self) -> int: ...

    @property
    def available(self) -> int:
        """Free or evictable."""

    def grow(self, pages: Sequence[int]) -> None: ...

    def shrink(self, page_count: int) -> dict[int, int]:
        """Gives up the pages that it got last, evicting as it must. Returns where any have gone."""


class RunShare:
    """The runs that hold a pool's pages. The last that it took is the first that it gives up."""

    def __init__(self, pool: ResizablePool, layout: pb.RunLayout, max_pages: int) -> None:
        self.pool = pool
        self.runs: list[int] = []
        self.run_pages = len(layout.first_pages)
        self.min_runs, self.max_runs = layout.min_runs, -(-max_pages // self.run_pages)
        self._first_pages, self._stride = layout.first_pages[:], layout.stride
        self._max_pages = max_pages

    def page_count(self, runs: int) -> int:
        return min(runs * self.run_pages, self._max_pages)

    def fewest_runs(self, more_pages: int = 0) -> int:
        """For the pages that requests hold, and so many more."""
        pages = self.pool.page_count - self.pool.available + more_pages
        return min(max(-(-pages // self.run_pages), self.min_runs), self.max_runs)

    def take(self, runs: Sequence[int]) -> None:
        self.runs += runs
        pages = [run * self._stride + page for run in runs for page in self._first_pages]
        self.pool.grow(pages[: self._max_pages - self.pool.page_count])

    def give_up(self, count: int) -> tuple[list[int], dict[int, int]]:
        """So many runs, and the new place of each page that was still in them."""
        kept = len(self.runs) - count
        self.runs, lost = self.runs[:kept], self.runs[kept:]
        return lost[::-1], self.pool.shrink(self.page_count(kept))
