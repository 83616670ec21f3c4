"""The manager for sliding-window attention, and for chunked attention."""

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation, PageTable
from outrider_router.kv_cache.eviction import Label, Retention
from outrider_router.kv_cache.groups.bounded import BoundedManager
from outrider_router.kv_cache.page_pool import PagePool
from outrider_router.kv_cache.radix_tree import TokenIds

_SPECULATIVE = Label(Retention.SPECULATIVE)


class SlidingWindowManager(BoundedManager):
    """A request holds the pages of its window, and gives up each as the window leaves it.

    They all stay cached, but are evicted first unless they lie in the window of a checkpoint: a
    position at which a later request is likely to resume.
    """

    growth_pages = 1

    def __init__(self, pool: PagePool, group: pb.CacheGroup) -> None:
        lookback = -(-(group.window_tokens - 1) // group.page_tokens)
        super().__init__(pool, group.page_tokens, lookback)
        self._chunk_tokens = group.window_tokens if group.is_chunked else 0

    def clear(self) -> None:
        super().clear()
        self._prefilled: dict[PageAllocation, int] = {}  # by the step being scheduled, so far

    def begin_step(self) -> bool:
        """Free what the last step's prefill chunks have left behind."""
        prefilled, self._prefilled, available = self._prefilled, {}, self.pool.available
        for allocation, end in prefilled.items():
            self.free_skipped(allocation, end)
        return self.pool.available > available

    def first_read(self, position: int) -> int:
        if self._chunk_tokens:
            tokens = position * self._page_tokens
            return (tokens - tokens % self._chunk_tokens) // self._page_tokens
        return max(position - self._lookback, 0)

    @property
    def appendable_pages(self) -> int:
        return self.pool.available

    def admission_pages(self, allocation: PageAllocation) -> int:
        return min(-(-allocation.token_count // self._page_tokens), self._lookback + 1)

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool:
        """Its whole window must fit, or it would hold a row and full pages while it waits."""
        needed = self.needed_at(allocation.pages, allocation.cached_tokens // self._page_tokens)
        new = self.admission_pages(allocation) - len(needed)
        return new + self.pool.count_evictable(needed) + spare <= self.pool.available

    def allocate(self, allocation: PageAllocation) -> None:
        super().allocate(allocation)
        start, queue = allocation.cached_tokens // self._page_tokens, self.pool.evictable
        hit = allocation.tables[self.pool.group].pages[:-1]
        if hit and queue.label(hit[0]).retention == Retention.SPECULATIVE:  # none foresaw it
            self._keep(allocation, start, Retention.SHARED)
        for page in hit:
            if queue.label(page).retention == Retention.LATEST:  # the conversation has gone on
                queue.relabel(page, _SPECULATIVE)
        if allocation.matched_pages > start:  # it diverges from a cached prompt, as the next may
            allocation.checkpoints.setdefault(allocation.matched_pages, Retention.SHARED)

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        return allocation.tables[self.pool.group].end + max(self.pool.available - spare, 0)

    def extend(self, allocation: PageAllocation, end: int) -> None:
        table = allocation.tables[self.pool.group]
        table.pages += [self.pool.take() for _ in range(table.end, end)]

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        start, self._prefilled[allocation] = allocation.tables[self.pool.group].cached_end, end
        self._cache_up_to(allocation, end)
        self._keep_planned(allocation, start, end)

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        self._prefilled.pop(allocation, None)
        table = self._cache_up_to(allocation, computed)
        self._keep(allocation, computed, Retention.LATEST)
        self._keep_planned(allocation, 0, computed)  # so they age from now on, as its full pages do
        self.pool.unref(reversed(table.pages))  # the first of a short row still give a hit

    def _cache_up_to(self, allocation: PageAllocation, end: int) -> PageTable:
        pool, table = self.pool, allocation.tables[self.pool.group]
        for index in range(table.cached_end, end):
            if pool.cache(page := table.pages[index - table.first], allocation.pages[index]):
                pool.evictable.relabel(page, _SPECULATIVE)
        table.cached_end = max(table.cached_end, end)
        return table

    def _keep_planned(self, allocation: PageAllocation, start: int, end: int) -> None:
        for position, retention in allocation.checkpoints.items():
            if start <= position <= end and retention >= Retention.LATEST:
                self._keep(allocation, position, retention)

    def _keep(self, allocation: PageAllocation, position: int, retention: Retention) -> None:
        """Label the cached pages of the window there, but not those kept for a better reason."""
        queue, cached, label = self.pool.evictable, self.pool.cached, Label(retention)
        for full_page in reversed(self.needed_at(allocation.pages, position)):
            page = cached.get(full_page)
            if page is not None and retention >= queue.label(page).retention:
                queue.relabel(page, label)
