"""The KV cache manager: the coordinator of the cache groups, each under a manager of its kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import EncoderKey, PageAllocation
from outrider_router.kv_cache.balancer import PoolBalancer
from outrider_router.kv_cache.eviction import Retention
from outrider_router.kv_cache.groups.bounded import BoundedManager
from outrider_router.kv_cache.groups.cross_attention import CrossAttentionManager
from outrider_router.kv_cache.groups.full_attention import FullAttentionManager
from outrider_router.kv_cache.groups.group_manager import CacheGroupManager
from outrider_router.kv_cache.groups.sliding_window import SlidingWindowManager
from outrider_router.kv_cache.groups.states import StateManager
from outrider_router.kv_cache.offload import HostCache
from outrider_router.kv_cache.page_pool import PagePool
from outrider_router.kv_cache.partial_hits import PartialHits
from outrider_router.kv_cache.radix_tree import TokenIds

_FULL_KINDS = (pb.CacheGroup.KIND_FULL, pb.CacheGroup.KIND_PRIVATE)
_MIN_AWAITED_PAGES = 4  # fewer are computed sooner than a step is waited for


class KVCacheManager:
    """Allocates pages in all cache groups or in none. A prefix hit is one that all can resume.

    Steps run in order, so a page may be reallocated while earlier steps still use it.
    """

    def __init__(
        self,
        groups: Sequence[pb.CacheGroup],
        page_counts: Sequence[int],
        host_page_counts: Sequence[int] = (),
        *,
        prefix_caching: bool = True,
        shared_pool: pb.SharedPool | None = None,
    ) -> None:
        self.page_count, self.page_tokens = page_counts[0], groups[0].page_tokens
        self.free_events = 0  # rises whenever pages become available
        size = self.page_tokens
        full_groups = [index for index, group in enumerate(groups) if group.kind in _FULL_KINDS]
        self.host = HostCache(host_page_counts, size, full_groups) if host_page_counts else None
        self._bounded: list[BoundedManager] = []
        self.states: list[StateManager] = []
        self.cross: CrossAttentionManager | None = None
        for index, (group, count) in enumerate(zip(groups, page_counts, strict=True)):
            if index in full_groups:
                continue
            if group.kind == pb.CacheGroup.KIND_CROSS:
                self.cross = CrossAttentionManager(index, count, size, caches=prefix_caching)
                continue
            pool = PagePool(index, 0 if shared_pool else count, self.host)
            if group.kind == pb.CacheGroup.KIND_WINDOW:
                self._bounded.append(SlidingWindowManager(pool, group))
            else:
                self.states.append(StateManager(pool, size, prefix_caching=prefix_caching))
                self._bounded.append(self.states[-1])
        self.group_count = len(groups)
        self.bounded_pools = [manager.pool for manager in self._bounded]
        ids = [] if shared_pool else list(range(self.page_count))
        self.full = FullAttentionManager(
            full_groups, ids, size, self.bounded_pools, self.host, prefix_caching
        )
        self.balancer = (
            PoolBalancer(shared_pool, page_counts, self.full, self._bounded)
            if shared_pool
            else None
        )
        self._managers: list[CacheGroupManager] = [self.full, *self._bounded]
        self._managers += [self.cross] if self.cross else []
        # A state exists only at the end of a page.
        self._has_partial_hits = all(group.kind != pb.CacheGroup.KIND_STATE for group in groups)
        self.clear()

    def clear(self) -> None:
        """Forget the prefix cache and every allocation."""
        for manager in self._managers:
            manager.clear()
        self._partial_hits = PartialHits(self.full, is_enabled=self._has_partial_hits)
        if self.host:
            self.host.clear()
        if self.balancer:
            self.balancer.clear()

    @property
    def available_pages(self) -> int:
        """Of full attention: free or evictable, or to be had from other groups' that are."""
        reclaimable = self.balancer.reclaimable_pages if self.balancer else 0
        return self.full.available + reclaimable

    @property
    def usage(self) -> tuple[int, int, int]:
        """Free, cached and held full pages. In a shared pool, with those that others displace."""
        full = self.full
        free, available, total = (
            self.balancer.usage
            if self.balancer
            else (full.free_count, full.available, full.page_count)
        )
        return free, available - free, total - available

    @property
    def appendable_pages(self) -> int:
        """How many calls to `append_page` are sure to succeed."""
        return min([manager.appendable_pages for manager in self._managers])

    @property
    def has_refused(self) -> bool:
        """Whether a shared pool has had no room for a request since it was last balanced."""
        return self.balancer is not None and self.balancer.refusal is not None

    @property
    def is_loading(self) -> bool:
        return self.host is not None and self.host.is_loading

    def cached_tokens(self, tokens: TokenIds, scope: bytes = b"", ends: Sequence[int] = ()) -> int:
        """The most that `allocate` can reuse, from the device or from host memory."""
        found = self.full.tree.find(scope, tokens)
        pages = len(found) + len(self.host.match(found, scope, tokens) if self.host else ())
        hit = self._partial_hits.find(pages, scope, tokens[:-1], ends)
        return hit.common_tokens if hit else pages * self.page_tokens

    def scored_tokens(self, tokens: TokenIds, scope: bytes, top_count: int) -> int:
        """As `cached_tokens`, for a prompt that needs logprobs with so many top tokens."""
        return self.full.scores.reusable_tokens(self.full.tree.find(scope, tokens[:-1]), top_count)

    def begin_step(self) -> None:
        self.free_events += self._partial_hits.begin_step()
        for manager in self._bounded:
            self.free_events += manager.begin_step()

    def rebalance(self, allocations: Collection[PageAllocation]) -> bool:
        """As `PoolBalancer.rebalance`, while the step being scheduled is empty."""
        if self.balancer is None:
            return False
        self._partial_hits.begin_step()  # its pages would not be followed if they moved
        return self.balancer.rebalance(allocations)

    def awaits_checkpoint(self, tokens: TokenIds, scope: bytes) -> bool:
        """Whether the step being scheduled saves a state that gives `tokens` a much longer hit."""
        if not (self.states and self.states[0].is_saving):
            return False
        pages = self.full.tree.find(scope, tokens[:-1])
        least = self._common_hits(pages)[-1] + _MIN_AWAITED_PAGES
        return least <= len(pages) and any(
            least <= position <= len(pages) and pages[position - 1] == page
            for position, page in self.states[0].pending_checkpoints()
        )

    def take_transfers(self) -> list[pb.Transfer]:
        """The offload copies for the step being scheduled."""
        if self.host is None:
            return []
        self.full.offload_ahead(self.host)
        return self.host.take_transfers()

    def allocate(
        self,
        tokens: TokenIds,
        spare_pages: int = 0,
        *,
        scope: bytes = b"",
        top_count: int | None = None,
        may_start_at: Callable[[int], bool] = lambda position: True,
        ends: Sequence[int] = (),
        checkpoints: Mapping[int, Retention] | None = None,
        encoder_key: EncoderKey | None = None,
    ) -> PageAllocation | None:
        """Pages for `tokens`, reusing their cached prefix. None if under `spare_pages` would stay.

        A hit is whole pages, but it may go on to one of the `ends`: that is worth copying a page.
        With a `top_count` the prompt needs logprobs, and the hit ends where the cached ones do.
        """
        # The last token is always computed: sampling needs its logits.
        node, matched = self.full.tree.pin(scope, reusable := tokens[:-1])
        allocation = PageAllocation(matched, len(matched), node, scope, len(tokens), encoder_key)
        allocation.checkpoints.update(checkpoints or {})
        waits = self.balancer and self.balancer.should_wait(allocation)
        if not waits and self.full.can_allocate(allocation, spare_pages):
            if top_count is None:
                self._load_from_host(allocation, reusable)
                count = len(allocation.pages)
            else:
                count = self.full.scores.reusable_tokens(matched, top_count) // self.page_tokens
            allocation.matched_pages = count
            hits = self._common_hits(allocation.pages[:count])
            resume_at = partial(self._allocate_all, allocation, spare_pages)
            is_whole = top_count is None and hits[-1] == count
            if is_whole and self._partial_hits.allocate(allocation, reusable, ends, resume_at):
                return allocation
            starts = (end * self.page_tokens for end in reversed(hits))
            if resume_at(next(filter(may_start_at, starts))):
                return allocation
        self.full.tree.unpin(allocation.node)
        if self.balancer:
            self.balancer.note_refusal(allocation, spare_pages)
        return None

    def extend(self, allocation: PageAllocation, start: int, end: int, spare_pages: int = 0) -> int:
        """Pages for the tokens from `start` to `end`. Returns the end that every group can reach.

        Earlier steps compute the tokens before `start`, and none of those is an unverified draft.
        """
        size, pools = self.page_tokens, self.bounded_pools
        before = [(pool, pool.available) for pool in pools] if pools else ()
        end_page = -(-end // size)
        for manager in self._managers:
            manager.free_skipped(allocation, start // size)
            end_page = min(end_page, manager.max_end(allocation, spare_pages))
        for manager in self._managers:
            manager.extend(allocation, end_page)
        for pool, available in before:
            self.free_events += pool.available > available
        return min(end, end_page * size)

    def append_page(self, allocation: PageAllocation, computed_tokens: int = 0) -> bool:
        """For decoding. False if a group has no page left."""
        end = (len(allocation.pages) + 1) * self.page_tokens
        return self.extend(allocation, computed_tokens, end) == end

    def note_progress(self, allocation: PageAllocation, computed_tokens: int) -> None:
        """As `StateManager.note_progress`. A draft that is not yet verified must not count."""
        for states in self.states:
            states.note_progress(allocation, computed_tokens)

    def cache(self, allocation: PageAllocation, tokens: TokenIds, computed_tokens: int) -> None:
        """Let other requests reuse the whole pages among the first `computed_tokens`."""
        self._partial_hits.note_writer(allocation)
        self.note_progress(allocation, computed_tokens)
        for manager in self._managers:
            manager.cache(allocation, tokens, computed_tokens // self.page_tokens)

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed_tokens: int) -> None:
        """Leave the computed pages in the prefix cache, and free the rest."""
        for manager in reversed(self._managers):  # the others cache under the full pages
            manager.free(allocation, tokens, computed_tokens // self.page_tokens)
        self.free_events += 1

    def _common_hits(self, pages: list[int], host_keys: list[bytes] | None = None) -> Sequence[int]:
        ends: Sequence[int] = range(len(pages) + len(host_keys or ()) + 1)
        for manager in self._managers:
            ends = manager.filter_hits(ends, pages, host_keys)
        return ends

    def _allocate_all(self, allocation: PageAllocation, spare_pages: int, start: int) -> bool:
        allocation.cached_tokens = start
        if fits := all(manager.can_allocate(allocation, spare_pages) for manager in self._managers):
            for manager in self._managers:
                manager.allocate(allocation)
        return fits

    def _load_from_host(self, allocation: PageAllocation, tokens: TokenIds) -> None:
        """Load what the longest hit of all groups lacks on the device."""
        if (host := self.host) is None:
            return
        keys = host.match(allocation.pages, allocation.scope, tokens)
        del keys[max(self._common_hits(allocation.pages, keys)[-1] - len(allocation.pages), 0) :]
        if keys:
            self.full.load(allocation, tokens, keys, host)
        # Anew, since what that evicted may have displaced other groups' pages from host memory.
        end = self._common_hits(allocation.pages, [])[-1]
        for manager in self._bounded:
            manager.pool.load(manager.needed_at(allocation.pages, end), host)
