"""Divides a hybrid model's memory between KV pages and recurrent states, by need.

Pages fill the memory from one end and states from the other, in runs of two states or as many
pages as take their room. Between steps the boundary moves: the side that shrinks evicts its oldest
entries, and what is still beyond the boundary is copied to its free places. So nothing fragments,
and within a step each side is a pool of a fixed size.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.eviction import SPECULATIVE_ONE_IN
from outrider_router.kv_cache.full_attention import FullAttentionManager
from outrider_router.kv_cache.page_pool import PagePool

_RUN_STATES = 2
_ADMISSION_STATES = 2  # the one that a request resumes from, and its own
_HEADROOM_SHARE = 16  # each side can take this part of the memory in one step
_FREE_SHARE = 64  # and this part without evicting, which within a step ignores the other side


class _Refusal(NamedTuple):
    """What a request that did not fit needs."""

    pages: int  # beside those that are held
    new_pages: int  # that are not cached


def state_ids(shared: pb.SharedPool) -> list[int]:
    """In the order in which the states take the runs, from the end."""
    runs = reversed(range(shared.run_count - 1))
    return [run + half * shared.run_count for run in runs for half in range(_RUN_STATES)]


class PoolBalancer:
    """Resizes the `full` groups' pool and the `states` pools. Sizes are in runs unless named."""

    def __init__(
        self, shared: pb.SharedPool, full: FullAttentionManager, states: Sequence[PagePool]
    ) -> None:
        self._full, self._states = full, states
        self._runs, self._run_pages = shared.run_count - 1, shared.run_pages
        self._max_pages = full.page_count
        self._min_state_runs = self._runs - -(-self._max_pages // self._run_pages)
        self._headroom = max(self._runs // _HEADROOM_SHARE, 1)
        self._min_free = self._runs / _FREE_SHARE
        self._state_runs = max(self._runs // 2, self._min_state_runs)
        full.page_count = self._page_count(self._state_runs)
        for pool in states:
            pool.page_count = self._state_runs * _RUN_STATES
        self._step = 0

    def clear(self) -> None:
        self.refusal: _Refusal | None = None  # the last since `rebalance`
        self._has_made_room = False  # as far as it could, for the one before
        self._resizes: list[pb.Resize] = []

    @property
    def reclaimable_pages(self) -> int:
        """How many more pages there would be with no state but those in use."""
        return self._page_count(self._fewest_state_runs()) - self._full.page_count

    def pages_of(self, states: int) -> int:
        """As many pages take the memory of these `states`."""
        return states * self._run_pages // _RUN_STATES

    def should_wait(self, match: PageAllocation) -> bool:
        """Whether a long prompt should wait a step, or it might evict pages before older states."""
        most = max(len(self._full.free_pages), self._min_free * self._run_pages)
        return self._new_pages(match) > most and not self._has_made_room

    def note_refusal(self, match: PageAllocation, spare_pages: int) -> None:
        """The next `rebalance` makes room for the request with this prefix match, if it can."""
        unheld = len(match.pages) - self._full.tree.pinned_pages(match.node)
        self.refusal = _Refusal(unheld + (new := self._new_pages(match)) + spare_pages, new)
        for pool in self._states:
            pool.touch_last(match.pages)

    def rebalance(self, allocations: Collection[PageAllocation]) -> bool:
        """Before a step takes pages. True if a request that did not fit should try again."""
        self._step = self._full.tree.now = self._step + 1
        for pool in self._states:
            pool.evictable.now = self._step
        refusal, self.refusal = self.refusal, None
        # The states' runs. Running requests come first, then a waiting one, then the caches.
        low = self._fewest_state_runs()
        high = max(self._most_state_runs(len(allocations)), low)
        had_made_room, self._has_made_room = self._has_made_room, refusal is not None
        new_pages = 0
        if refusal:
            fewest = self._fewest_state_runs(_ADMISSION_STATES)
            if fewest <= (most := self._most_state_runs(refusal.pages)):
                low, high, new_pages = fewest, most, refusal.new_pages
        target = self._within(low, high, self._state_runs + self._shift(new_pages))
        if has_moved := target != self._state_runs:
            self._resize(target, allocations)
        return has_moved or (self._has_made_room and not had_made_room)

    def take_resizes(self) -> list[pb.Resize]:
        resizes, self._resizes = self._resizes, []
        return resizes

    def _new_pages(self, match: PageAllocation) -> int:
        return -(-match.token_count // self._full.page_tokens) - len(match.pages)

    def _within(self, low: int, high: int, target: int) -> int:
        """Leaves headroom at both ends: more than it must, or it would move again at once."""
        headroom = min(self._headroom, (high - low) // 4)
        low, high = low + headroom, high - headroom
        if self._state_runs < low:
            low += headroom // 2
        elif self._state_runs > high:
            high -= headroom // 2
        return min(max(target, low), high)

    def _shift(self, new_pages: int) -> int:
        """If a side is low on free memory, evicts the oldest of both, and shares what is free."""
        if min(self._free_runs(new_pages)) >= self._min_free:
            return 0
        while sum(self._free_runs(new_pages)) < 4 * self._min_free and self._evict_oldest():
            pass
        for_pages, for_states = self._free_runs(new_pages)
        is_even = abs(for_pages - for_states) < self._min_free
        if is_even or min(for_pages, for_states) >= self._min_free:
            return 0
        return int((for_pages - for_states) / 2)

    def _free_runs(self, new_pages: int) -> tuple[float, float]:
        pages = len(self._full.free_pages) - new_pages
        return pages / self._run_pages, min([p.free_count for p in self._states]) / _RUN_STATES

    def _evict_oldest(self) -> bool:
        """Spares what the last step used, such as the prefix of the prompt that waits for room."""
        full, states = self._full, min(self._states, key=lambda pool: pool.free_count)
        queue, page_use = states.evictable, min(full.tree.oldest_use, self._step - 1)
        is_over_share = queue.expendable > self._runs * _RUN_STATES // SPECULATIVE_ONE_IN
        if queue and queue.oldest_use < (self._step - 1 if is_over_share else page_use):
            states.evict()
        elif page_use < self._step - 1:
            count = min(full.tree.oldest_pages, -(-self._run_pages // _RUN_STATES))
            full.make_free(len(full.free_pages) + count)
        else:
            return False
        return True

    def _fewest_state_runs(self, more_states: int = 0) -> int:
        held = max([pool.page_count - pool.available for pool in self._states])
        return max(-(-(held + more_states) // _RUN_STATES), self._min_state_runs)

    def _most_state_runs(self, more_pages: int) -> int:
        held = self._full.page_count - self._full.appendable_pages
        return self._runs - max(-(-(held + more_pages) // self._run_pages), 1)

    def _page_count(self, state_runs: int) -> int:
        return min((self._runs - state_runs) * self._run_pages, self._max_pages)

    def _resize(self, state_runs: int, allocations: Collection[PageAllocation]) -> None:
        self._state_runs, full = state_runs, self._full
        moved = dict.fromkeys(full.groups, full.resize(self._page_count(state_runs)))
        moved |= {pool.group: pool.resize(state_runs * _RUN_STATES) for pool in self._states}
        moved = {group: targets for group, targets in moved.items() if targets}
        for allocation in allocations if moved else ():
            allocation.move_pages(moved)
        if moved or full.host:
            resize = pb.Resize(transfers=full.host.take_transfers() if full.host else ())
            for group, targets in moved.items():
                resize.moves.add(group=group, sources=targets.keys(), targets=targets.values())
            self._resizes.append(resize)
