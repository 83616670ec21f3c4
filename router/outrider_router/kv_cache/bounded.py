"""The manager for sliding-window attention, and the base that it shares with recurrent states.

In these groups a request holds pages only near its position. It can resume from a cached prefix
wherever the pages just before are still cached. Positions here are in pages.
"""

from abc import abstractmethod
from collections.abc import Sequence

from outrider_router.kv_cache.allocation import PageAllocation, PageTable
from outrider_router.kv_cache.group_manager import CacheGroupManager
from outrider_router.kv_cache.page_pool import PagePool
from outrider_router.kv_cache.radix_tree import TokenIds


class BoundedManager(CacheGroupManager):
    """The base of groups in which a token reads at most `lookback` entries before its page."""

    def __init__(self, pool: PagePool, page_tokens: int, lookback: int) -> None:
        self.pool = pool
        self._page_tokens = page_tokens
        self._lookback = lookback

    def clear(self) -> None:
        self.pool.clear()

    def filter_hits(
        self, ends: Sequence[int], full_pages: list[int], host_keys: list[bytes] | None = None
    ) -> Sequence[int]:
        resumable, run = {0}, 0
        for end, is_cached in enumerate(self.pool.find(full_pages, host_keys), 1):
            run = run + 1 if is_cached else 0
            if run >= min(self._lookback, end):
                resumable.add(end)
        return [end for end in ends if end in resumable]

    def needed_at(self, full_pages: list[int], end: int) -> list[int]:
        """The full pages under which a request that resumes at `end` needs this group's."""
        return full_pages[max(end - self._lookback, 0) : end]

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool:
        needed = self.needed_at(allocation.pages, allocation.cached_tokens // self._page_tokens)
        return 1 + self.pool.count_evictable(needed) + spare <= self.pool.available

    def allocate(self, allocation: PageAllocation) -> None:
        pool, start = self.pool, allocation.cached_tokens // self._page_tokens
        pages = [pool.ref(pool.cached[page]) for page in self.needed_at(allocation.pages, start)]
        # One new page at once, since the first chunk may come in a later step.
        allocation.tables[pool.group] = PageTable([*pages, pool.take()], start - len(pages), start)

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        self._unref_before(self._cache_up_to(allocation, computed), computed - self._lookback)

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        self.pool.unref(self._cache_up_to(allocation, computed).pages)

    def _unref_before(self, table: PageTable, index: int) -> None:
        skipped = max(index - table.first, 0)
        self.pool.unref(table.pages[:skipped])
        del table.pages[:skipped]
        table.first += skipped

    @abstractmethod
    def _cache_up_to(self, allocation: PageAllocation, end: int) -> PageTable:
        """Offer the entries before `end` to the prefix cache. Returns this group's table."""


class SlidingWindowManager(BoundedManager):
    """A request holds the pages of its window, and gives up each as the window leaves it."""

    def __init__(self, pool: PagePool, page_tokens: int, window_tokens: int) -> None:
        super().__init__(pool, page_tokens, lookback=-(-(window_tokens - 1) // page_tokens))

    @property
    def appendable_pages(self) -> int:
        return self.pool.available

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        return allocation.tables[self.pool.group].end + max(self.pool.available - spare, 0)

    def extend(self, allocation: PageAllocation, end: int) -> None:
        table = allocation.tables[self.pool.group]
        table.pages += [self.pool.take() for _ in range(table.end, end)]

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        self._cache_up_to(allocation, end)

    def _cache_up_to(self, allocation: PageAllocation, end: int) -> PageTable:
        table = allocation.tables[self.pool.group]
        for index in range(table.cached_end, end):
            self.pool.cache(table.pages[index - table.first], allocation.pages[index])
        table.cached_end = max(table.cached_end, end)
        return table
