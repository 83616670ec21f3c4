"""The base of the managers for sliding windows and recurrent states.

In these groups a request holds pages only near its position. It can resume from a cached prefix
wherever the pages just before are still cached. Positions here are in pages.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from outrider_router.kv_cache.allocation import PageAllocation, PageTable
from outrider_router.kv_cache.groups.group_manager import CacheGroupManager
from outrider_router.kv_cache.page_pool import PagePool


class BoundedManager(CacheGroupManager):
    """The base of groups in which a token reads at most `lookback` entries before its page."""

    growth_pages: ClassVar[int]  # that a running request must be able to take for its next entry

    def __init__(self, pool: PagePool, page_tokens: int, lookback: int) -> None:
        self.pool = pool
        self._page_tokens = page_tokens
        self._lookback = lookback

    def clear(self) -> None:
        self.pool.clear()

    @abstractmethod
    def begin_step(self) -> bool:
        """Finish what the last step left. Returns whether pages may have become available."""

    @abstractmethod
    def admission_pages(self, allocation: PageAllocation) -> int:
        """The most pages that `can_allocate` asks for, those of a prefix hit included."""

    def first_read(self, position: int) -> int:
        """The first entry that any token from this position on reads."""
        return max(position - self._lookback, 0)

    def filter_hits(
        self, ends: Sequence[int], full_pages: list[int], host_keys: list[bytes] | None = None
    ) -> Sequence[int]:
        resumable, first_cached = {0}, 0
        for end, is_cached in enumerate(self.pool.find(full_pages, host_keys), 1):
            first_cached = first_cached if is_cached else end
            if first_cached <= self.first_read(end):
                resumable.add(end)
        return [end for end in ends if end in resumable]

    def needed_at(self, full_pages: list[int], end: int) -> list[int]:
        """The full pages under which a request that resumes at `end` needs this group's."""
        return full_pages[self.first_read(end) : end]

    def touch_hit(self, full_pages: list[int]) -> None:
        """Counts as a use of the pages that the longest hit within `full_pages` needs."""
        pool, end = self.pool, self.filter_hits(range(len(full_pages) + 1), full_pages)[-1]
        pool.unref([pool.ref(pool.cached[page]) for page in self.needed_at(full_pages, end)][::-1])

    def allocate(self, allocation: PageAllocation) -> None:
        pool, start = self.pool, allocation.cached_tokens // self._page_tokens
        pages = [pool.ref(pool.cached[page]) for page in self.needed_at(allocation.pages, start)]
        # One new page at once, since the first chunk may come in a later step.
        allocation.tables[pool.group] = PageTable([*pages, pool.take()], start - len(pages), start)

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        self._unref_before(self._cache_up_to(allocation, computed), self.first_read(computed))

    def _unref_before(self, table: PageTable, index: int) -> None:
        if (skipped := index - table.first) > 0:
            self.pool.unref(table.pages[:skipped])
            del table.pages[:skipped]
            table.first = index

    @abstractmethod
    def _cache_up_to(self, allocation: PageAllocation, end: int) -> PageTable:
        """Offer the entries before `end` to the prefix cache. Returns this group's table."""
