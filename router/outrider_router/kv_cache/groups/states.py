"""The manager of recurrent states (linear attention, Mamba) and their checkpoints."""

from collections.abc import Iterator

from outrider_router.kv_cache.allocation import PageAllocation, PageTable
from outrider_router.kv_cache.checkpoints import is_on_grid
from outrider_router.kv_cache.eviction import SPECULATIVE_ONE_IN, Label, Retention
from outrider_router.kv_cache.groups.bounded import BoundedManager
from outrider_router.kv_cache.page_pool import PagePool
from outrider_router.kv_cache.radix_tree import TokenIds

_UNLIMITED = 2**31
_RESERVED_STATES = 4  # that speculative checkpoints leave for the others
_PAGES_BETWEEN_USES = 8  # a request that decodes counts as using its prompt's checkpoints


class StateManager(BoundedManager):
    """A page is one recurrent state, which a request's entries repeat as it is updated in place.

    Where the entries change to another page, the old one stays behind as a checkpoint. The rows of
    a step run in parallel, so it enters the prefix cache when the next step begins. Between steps
    a request holds one state, and those of the further pages that its drafts might reach.
    """

    appendable_pages = _UNLIMITED
    growth_pages = 0

    def __init__(self, pool: PagePool, page_tokens: int, *, prefix_caching: bool) -> None:
        super().__init__(pool, page_tokens, lookback=1)
        self._prefix_caching = prefix_caching

    def clear(self) -> None:
        super().clear()
        # For requests that enter a page: the entry that the steps so far are sure to reach.
        self._last_entries: dict[PageAllocation, int] = {}
        self._speculative_count = self._output_count = 0

    def begin_step(self) -> bool:
        """Cache the last step's checkpoints. Returns whether there was anything to do."""
        last_entries, self._last_entries = self._last_entries, {}
        self._speculative_count = self._output_count = 0
        for allocation, last in last_entries.items():
            self._unref_before(self._cache_up_to(allocation, last), last)
        return bool(last_entries)

    def note_progress(self, allocation: PageAllocation, computed_tokens: int) -> None:
        """The steps before the next `begin_step` compute at least so many of its tokens."""
        last = (computed_tokens - 1) // self._page_tokens
        if last > allocation.tables[self.pool.group].first:
            self._last_entries[allocation] = last

    @property
    def is_saving(self) -> bool:
        """If not, there are no `pending_checkpoints`."""
        return bool(self._last_entries)

    def pending_checkpoints(self) -> Iterator[tuple[int, int]]:
        """Those that the step being scheduled saves: each one's position, and its full page."""
        for allocation, last in self._last_entries.items():
            for position, _ in self._checkpoints(allocation.tables[self.pool.group], last):
                yield position, allocation.pages[position - 1]

    def admission_pages(self, allocation: PageAllocation) -> int:
        return 2  # the state that it resumes from, and its own

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool:
        """Running requests need no more pages, so none is spared."""
        needed = self.needed_at(allocation.pages, allocation.cached_tokens // self._page_tokens)
        return 1 + self.pool.count_evictable(needed) <= self.pool.available

    def allocate(self, allocation: PageAllocation) -> None:
        start, matched = allocation.cached_tokens // self._page_tokens, allocation.matched_pages
        plan = allocation.checkpoints
        is_next_turn = start > 0 and self._note_hit(allocation, start)
        if matched > start:  # it diverges from a cached prompt here, and so may the next
            retention = Retention.SPECULATIVE if is_next_turn else Retention.SHARED
            plan[matched] = max(plan.get(matched, retention), retention)
        self._keep_planned(allocation, start)
        super().allocate(allocation)

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        self._drop_old_output(allocation, computed, is_final=False)
        if computed % _PAGES_BETWEEN_USES == 0:
            self._keep_planned(allocation, computed)

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        return _UNLIMITED

    def extend(self, allocation: PageAllocation, end: int) -> None:
        pool, table = self.pool, allocation.tables[self.pool.group]
        for index in range(table.end, end):
            is_new = self._prefix_caching and self._takes_checkpoint(allocation, index)
            table.pages.append(pool.take() if is_new else pool.ref(table.pages[-1]))

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        """See `note_progress`, which needs the exact number of tokens."""

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        self._last_entries.pop(allocation, None)
        table = self._cache_up_to(allocation, computed)
        if table.end == computed:  # no token or draft followed, so its own state is a checkpoint
            self._cache_state(allocation, computed, table.pages[-1])
        self._drop_old_output(allocation, computed, is_final=True)
        self._keep_planned(allocation, computed)  # they outlast the output's: it may not come back
        self.pool.unref(table.pages)

    def _note_hit(self, allocation: PageAllocation, position: int) -> bool:
        """Returns whether it continues a conversation, whose states it then supersedes."""
        queue, page = self.pool.evictable, self.pool.cached[allocation.pages[position - 1]]
        retention, turn = queue.label(page)
        if is_next_turn := retention == Retention.LATEST or turn is not None:
            for superseded in [page] if turn is None else queue.pages_of(turn):
                queue.relabel(superseded, Label(Retention.SUPERSEDED))
        elif position == allocation.matched_pages:
            queue.relabel(page, Label(Retention.SHARED))
        return is_next_turn

    def _retention(self, allocation: PageAllocation, position: int) -> Retention | None:
        """None if no checkpoint is wanted there. An output may end in any page."""
        if (planned := allocation.checkpoints.get(position)) is not None:
            return planned
        if position >= allocation.token_count // self._page_tokens:
            return Retention.OUTPUT
        return Retention.SPECULATIVE if is_on_grid(position) else None

    def _takes_checkpoint(self, allocation: PageAllocation, position: int) -> bool:
        """Checkpoints are held until the next step, so they leave states for admissions."""
        if (retention := self._retention(allocation, position)) is None:
            return False
        available = self.pool.available
        if retention == Retention.SPECULATIVE:
            self._speculative_count += 1
            most = max(self.pool.expendable, available // SPECULATIVE_ONE_IN)
            return self._speculative_count <= most and available > _RESERVED_STATES
        if retention == Retention.OUTPUT:
            self._output_count += 1
            return self._output_count <= available
        return available > 0

    def _checkpoints(self, table: PageTable, end: int) -> Iterator[tuple[int, int]]:
        """Those up to position `end` that are not cached yet, each with its state."""
        for position in range(table.cached_end + 1, min(end, table.end - 1) + 1):
            page = table.pages[position - 1 - table.first]
            if table.pages[position - table.first] != page:
                yield position, page

    def _cache_up_to(self, allocation: PageAllocation, end: int) -> PageTable:
        table = allocation.tables[self.pool.group]
        for position, page in self._checkpoints(table, end):
            self._cache_state(allocation, position, page)
        table.cached_end = max(table.cached_end, min(end, table.end - 1))
        return table

    def _cache_state(self, allocation: PageAllocation, position: int, page: int) -> None:
        """An output's page joins the tree only if its tokens are kept. Else the state goes too."""
        pool, full_page = self.pool, allocation.pages[position - 1]
        retention = self._retention(allocation, position) or Retention.SPECULATIVE
        if full_page not in pool.cached:
            pool.cache(page, full_page)
            pool.evictable.relabel(page, Label(Retention.SPECULATIVE))
            if retention == Retention.OUTPUT:
                allocation.tables[pool.group].output_checkpoints.append(position)
        self._keep(allocation, position, retention)

    def _keep_planned(self, allocation: PageAllocation, end: int) -> None:
        for position, retention in allocation.checkpoints.items():
            if position <= end and retention >= Retention.LATEST:
                self._keep(allocation, position, retention)

    def _keep(self, allocation: PageAllocation, position: int, retention: Retention) -> None:
        """Label the state there, if it is cached, and not already for a better reason."""
        queue, page = self.pool.evictable, self.pool.cached.get(allocation.pages[position - 1])
        if page is not None and retention >= queue.label(page).retention:
            is_at_end = position >= allocation.token_count // self._page_tokens - 1
            ends_turn = retention == Retention.LATEST or (
                is_at_end and retention < Retention.LATEST
            )
            queue.relabel(page, Label(retention, allocation.turn if ends_turn else None))

    def _drop_old_output(self, allocation: PageAllocation, known: int, *, is_final: bool) -> None:
        """Of the checkpoints within the output's `known` pages, the next turn needs the last.

        A few others stay as speculative ones, in case the output does not come back verbatim.
        """
        pool, positions = self.pool, allocation.tables[self.pool.group].output_checkpoints
        while len(positions) > 1 and positions[1] <= known:
            full_page = allocation.pages[(position := positions.pop(0)) - 1]
            if not (is_final or is_on_grid(position)):
                pool.forget([full_page])
            elif full_page in pool.cached:
                label = Label(Retention.SPECULATIVE, allocation.turn)
                pool.evictable.relabel(pool.cached[full_page], label)
        if is_final and positions and positions[0] <= known:
            self._keep(allocation, positions[0], Retention.LATEST)
