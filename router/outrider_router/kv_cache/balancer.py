"""Divides the KV cache's memory among full attention, sliding windows and states, by need.

The memory is cut into runs, each of which holds the pages of one group. Between steps runs change
hands: the group that shrinks evicts its oldest entries, and what is still in those runs is copied
to its free places. So nothing fragments, and within a step each group is a pool of a fixed size.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.eviction import SPECULATIVE_ONE_IN
from outrider_router.kv_cache.groups.bounded import BoundedManager
from outrider_router.kv_cache.groups.full_attention import FullAttentionManager
from outrider_router.kv_cache.run_share import RunShare

_HEADROOM_SHARE = 16  # each group can take this part of the memory in one step
_FREE_SHARE = 64  # and this part without evicting, which within a step ignores the other groups


class _Refusal(NamedTuple):
    """What a request that did not fit needs."""

    pages: list[int]  # for each share, beside those that are held
    new_pages: int  # of full attention, that are not cached


class PoolBalancer:
    """Resizes the pools, which must start empty. Sizes are in runs unless named.

    A list has the `full` groups' entry, and then one for each of the `bounded`.
    """

    def __init__(
        self,
        shared: pb.SharedPool,
        max_page_counts: Sequence[int],
        full: FullAttentionManager,
        bounded: Sequence[BoundedManager],
    ) -> None:
        self._full, self._bounded, self._runs = full, bounded, shared.run_count
        self._shares = [RunShare(full, shared.groups[0], max_page_counts[0])]
        for pool in (manager.pool for manager in bounded):
            layout = shared.groups[pool.group]
            self._shares.append(RunShare(pool, layout, max_page_counts[pool.group]))
        self._growth_pages = [1, *(manager.growth_pages for manager in bounded)]
        self._headroom = max(self._runs // _HEADROOM_SHARE, 1)
        self._min_free = self._runs / _FREE_SHARE
        self._step = start = 0
        even = [self._runs // len(self._shares)] * len(self._shares)
        sizes = self._fit([share.min_runs for share in self._shares], even)
        for share, size in zip(self._shares, sizes, strict=True):
            share.take(range(start, start := start + size))

    def clear(self) -> None:
        self.refusal: _Refusal | None = None  # the last since `rebalance`
        self._has_made_room = False  # as far as it could, for the one before
        self._resizes: list[pb.Resize] = []

    @property
    def reclaimable_pages(self) -> int:
        """How many more full pages there would be if the others kept only what is in use."""
        full, *others = self._shares
        runs = self._runs - sum([share.fewest_runs() for share in others])
        return full.page_count(runs) - self._full.page_count

    @property
    def usage(self) -> tuple[int, int, int]:
        """Free, available and all pages, each counted as the full pages that it displaces."""
        free = available = total = 0
        for share in self._shares:
            pool, scale = share.pool, self._shares[0].run_pages
            free += pool.free_count * scale // share.run_pages
            available += pool.available * scale // share.run_pages
            total += pool.page_count * scale // share.run_pages
        return free, available, total

    def should_wait(self, match: PageAllocation) -> bool:
        """Whether a long prompt should wait a step, or it might evict pages out of turn."""
        most = max(self._full.free_count, self._min_free * self._shares[0].run_pages)
        return self._new_pages(match) > most and not self._has_made_room

    def note_refusal(self, match: PageAllocation, spare_pages: int) -> None:
        """The next `rebalance` makes room for the request with this prefix match, if it can."""
        unheld = len(match.pages) - self._full.tree.pinned_pages(match.node)
        pages = [unheld + (new := self._new_pages(match)) + spare_pages]
        for manager in self._bounded:
            pages.append(manager.admission_pages(match) + manager.growth_pages * spare_pages)
            manager.touch_hit(match.pages)
        self.refusal = _Refusal(pages, new)

    def rebalance(self, allocations: Collection[PageAllocation]) -> bool:
        """Before a step takes pages. True if a request that did not fit should try again."""
        self._step = self._full.tree.now = self._step + 1
        for manager in self._bounded:
            manager.pool.evictable.now = self._step
        refusal, self.refusal = self.refusal, None
        had_made_room, self._has_made_room = self._has_made_room, refusal is not None
        # Running requests come first, then a waiting one, then the caches.
        floors, new_pages = self._floors_for_running(len(allocations)), 0
        if refusal:
            wanted = list(map(max, floors, self._fewest(refusal.pages)))
            if sum(wanted) <= self._runs:
                floors, new_pages = wanted, refusal.new_pages
        sizes = [len(share.runs) for share in self._shares]
        lows = self._with_headroom(floors, sizes)
        targets = self._fit(lows, self._even_out(sizes, new_pages))
        # A move takes time by the pages in use, so a small one must be needed.
        if has_moved := any(
            target > size and (size < low or target - size >= self._min_free / 2)
            for size, target, low in zip(sizes, targets, lows, strict=True)
        ):
            self._resize(targets, allocations)
        return has_moved or (self._has_made_room and not had_made_room)

    def take_resizes(self) -> list[pb.Resize]:
        resizes, self._resizes = self._resizes, []
        return resizes

    def _new_pages(self, match: PageAllocation) -> int:
        return -(-match.token_count // self._full.page_tokens) - len(match.pages)

    def _fewest(self, more_pages: Sequence[int]) -> list[int]:
        return list(map(RunShare.fewest_runs, self._shares, more_pages))

    def _floors_for_running(self, rows: int) -> list[int]:
        """With room for every row to grow. If there is less, half of it is shared out by need."""
        wanted = self._fewest([rows * pages for pages in self._growth_pages])
        if sum(wanted) <= self._runs:
            return wanted
        floors = [share.fewest_runs() for share in self._shares]
        room, lack = self._runs - sum(floors), sum(wanted) - sum(floors)
        for index, most in enumerate(wanted):
            part = -(-(most - floors[index]) * room // (2 * lack))
            floors[index] += min(part, self._runs - sum(floors))
        return floors

    def _with_headroom(self, floors: list[int], sizes: list[int]) -> list[int]:
        """A group that changes is left more than it must have, or runs would soon move back."""
        headroom = min(self._headroom, (self._runs - sum(floors)) // (2 * len(floors)))
        ample = [floor + headroom + headroom // 2 for floor in floors]
        return [
            most if size < floor + headroom else min(size, most)
            for floor, most, size in zip(floors, ample, sizes, strict=True)
        ]

    def _fit(self, lows: list[int], wishes: list[int]) -> list[int]:
        """Sizes near the `wishes` that add up. Those furthest above their `lows` yield first."""
        highs = [share.max_runs for share in self._shares]
        sizes = list(map(min, map(max, wishes, lows), highs))
        if missing := self._runs - sum(sizes):
            for i in sorted(range(len(sizes)), key=lambda i: lows[i] - sizes[i]):
                size = min(max(sizes[i] + missing, lows[i]), highs[i])
                sizes[i], missing = size, missing - (size - sizes[i])
        return sizes

    def _even_out(self, sizes: list[int], new_pages: int) -> list[int]:
        """If a group is low on free memory, evicts the oldest of all, and shares what is free."""
        if min(self._free_runs(new_pages)) >= self._min_free:
            return sizes
        enough = 2 * len(sizes) * self._min_free
        while sum(self._free_runs(new_pages)) < enough and self._evict_oldest():
            pass
        free = self._free_runs(new_pages)
        if min(free) >= self._min_free or max(free) - min(free) < self._min_free:
            return sizes
        mean = sum(free) / len(free)
        return [size + int(mean - own) for size, own in zip(sizes, free, strict=True)]

    def _free_runs(self, new_pages: int) -> list[float]:
        free = [share.pool.free_count / share.run_pages for share in self._shares]
        free[0] -= new_pages / self._shares[0].run_pages
        return free

    def _evict_oldest(self) -> bool:
        """Spares what the last step used, such as the prefix of the prompt that waits for room."""
        full, recent = self._full, self._step - 1
        victim, oldest_use = None, min(full.tree.oldest_use, recent)
        for manager, share in zip(self._bounded, self._shares[1:], strict=True):
            if (queue := manager.pool.evictable) and (use := queue.oldest_use) < recent:
                if queue.expendable > self._runs * share.run_pages // SPECULATIVE_ONE_IN:
                    use = -1
                if use < oldest_use:
                    victim, oldest_use = (manager.pool, share), use
        if victim:
            pool, share = victim
            pool.evict(-(-share.run_pages // 2))
        elif oldest_use < recent:
            count = min(full.tree.oldest_pages, -(-self._shares[0].run_pages // 2))
            full.make_free(full.free_count + count)
        return oldest_use < recent

    def _resize(self, sizes: list[int], allocations: Collection[PageAllocation]) -> None:
        full, spare, moved = self._full, list[int](), dict[int, dict[int, int]]()
        groups = [full.groups, *([manager.pool.group] for manager in self._bounded)]
        for share, size, own in zip(self._shares, sizes, groups, strict=True):
            if size < len(share.runs):
                runs, targets = share.give_up(len(share.runs) - size)
                spare += runs
                moved |= dict.fromkeys(own if targets else (), targets)
        for share, size in zip(self._shares, sizes, strict=True):
            if count := size - len(share.runs):
                share.take(spare[:count])
                del spare[:count]
        for allocation in allocations if moved else ():
            allocation.move_pages(moved)
        if moved or full.host:
            resize = pb.Resize(transfers=full.host.take_transfers() if full.host else ())
            for group, targets in moved.items():
                resize.moves.add(group=group, sources=targets.keys(), targets=targets.values())
            self._resizes.append(resize)
