"""The pages of full attention, and the radix tree that is the prefix cache of all groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from outrider_router.kv_cache.allocation import PageAllocation, PageTable
from outrider_router.kv_cache.groups.group_manager import CacheGroupManager
from outrider_router.kv_cache.offload import FULL, HostCache
from outrider_router.kv_cache.page_pool import PagePool
from outrider_router.kv_cache.radix_tree import RadixTree, TokenIds
from outrider_router.kv_cache.score_cache import ScoreCache

_MAX_OFFLOADED_AHEAD = 4096  # pages


@dataclass(eq=False)
class FullAttentionManager(CacheGroupManager):
    """A request holds a page for every token. All full-attention `groups` use the same page ids.

    The other groups' `pools` cache their pages under these ids, so they are told when one goes.
    """

    groups: Sequence[int]
    ids: list[int]  # of its pages
    page_tokens: int
    pools: Sequence[PagePool]
    host: HostCache | None
    prefix_caching: bool

    def __post_init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.free_pages = self.ids[::-1]
        self.tree = RadixTree(self.page_tokens)
        self.scores = ScoreCache(self.page_tokens)
        self._taken_pages = 0  # since the last `offload_ahead`

    @property
    def page_count(self) -> int:
        return len(self.ids)

    @property
    def free_count(self) -> int:
        return len(self.free_pages)

    @property
    def available(self) -> int:
        return len(self.free_pages) + self.tree.evictable_pages

    @property
    def appendable_pages(self) -> int:
        return self.available

    def filter_hits(
        self, ends: Sequence[int], full_pages: list[int], host_keys: list[bytes] | None = None
    ) -> Sequence[int]:
        return ends

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool:
        missing = -(-allocation.token_count // self.page_tokens) - len(allocation.pages)
        return missing + spare <= self.available

    def allocate(self, allocation: PageAllocation) -> None:
        self.extend(allocation, -(-allocation.token_count // self.page_tokens))
        for group in self.groups:
            allocation.tables[group] = PageTable(allocation.pages)

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        """Every page is read to the end."""

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        return len(allocation.pages) + max(self.available - spare, 0)

    def extend(self, allocation: PageAllocation, end: int) -> None:
        if end > len(allocation.pages):
            allocation.pages += self._take(end - len(allocation.pages))

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        start, pages, scope = allocation.shared_pages, allocation.pages, allocation.scope
        if self.prefix_caching and start < end:
            run = tokens[start * self.page_tokens : end * self.page_tokens]
            if node := self.tree.extend(allocation.node, scope, run, pages[start:end]):
                allocation.node, allocation.shared_pages = node, end
                if self.host:
                    self.host.add_keys(pages[start:end], pages[:start], scope, tokens)

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        end = max(computed, allocation.shared_pages)
        # Another request may have cached the same tokens first. These pages are then duplicates.
        node, in_tree = self.tree.pin(allocation.scope, tokens[: end * self.page_tokens])
        self.tree.unpin(allocation.node)
        duplicates = allocation.pages[allocation.shared_pages : len(in_tree)]
        for pool in self.pools:
            pool.rekey(duplicates, in_tree[allocation.shared_pages :])
        allocation.node, allocation.shared_pages = node, len(in_tree)
        allocation.pages[: len(in_tree)] = in_tree
        self.cache(allocation, tokens, end)
        self.tree.unpin(allocation.node)
        self._set_free(duplicates + allocation.pages[allocation.shared_pages :])

    def load(
        self, allocation: PageAllocation, tokens: TokenIds, keys: list[bytes], host: HostCache
    ) -> None:
        """Extend a prefix match, and the tree, by the offloaded pages with these `keys`."""
        pages = host.load(FULL, keys, self._take)
        host.keys.update(zip(pages, keys, strict=True))
        run = tokens[len(allocation.pages) * self.page_tokens :][: len(pages) * self.page_tokens]
        node = self.tree.extend(allocation.node, allocation.scope, run, pages)
        assert node is not None
        allocation.pages += pages
        allocation.node, allocation.shared_pages = node, len(allocation.pages)

    def offload_ahead(self, host: HostCache) -> None:
        """Copy the next pages to be evicted now, so that no forward pass waits for the copy."""
        ahead = min(self.page_count // 4, host.page_counts[FULL] // 4, _MAX_OFFLOADED_AHEAD)
        if self._taken_pages > ahead // 8 and not host.is_loading:
            self._taken_pages = 0
            pages = islice(self.tree.evictable(), max(ahead - len(self.free_pages), 0))
            host.save(FULL, ((page, page) for page in pages))

    def grow(self, pages: Sequence[int]) -> None:
        self.ids += pages
        self.free_pages[:0] = reversed(pages)

    def shrink(self, page_count: int) -> dict[int, int]:
        """Gives up the pages that it got last, evicting as it must. Returns where any have gone."""
        lost = set(self.ids[page_count:])
        del self.ids[page_count:]
        self.make_free(len(lost))
        sources = lost.difference(self.free_pages)
        self.free_pages = [page for page in self.free_pages if page not in lost]
        if targets := {source: self.free_pages.pop() for source in sources}:
            self.tree.move_pages(targets)
            self.scores.move_pages(targets)
            for pool in self.pools:
                pool.move_full_pages(targets)
            keys = self.host.keys if self.host else {}
            keys.update([(targets[page], keys.pop(page)) for page in sources if page in keys])
        return targets

    def make_free(self, count: int) -> None:
        """Evict until so many pages are free."""
        if count > len(self.free_pages):
            evicted = self.tree.evict(count - len(self.free_pages))
            if self.host:
                self.host.save(FULL, zip(evicted, evicted, strict=True))
            for pool in self.pools:
                pool.offload(evicted)
            self._set_free(evicted)

    def _take(self, count: int) -> list[int]:
        self._taken_pages += count
        self.make_free(count)
        return [self.free_pages.pop() for _ in range(count)]

    def _set_free(self, pages: list[int]) -> None:
        self.free_pages += pages
        self.scores.forget(pages)
        for pool in self.pools:
            pool.forget(pages)
        if self.host:
            self.host.forget(pages)
