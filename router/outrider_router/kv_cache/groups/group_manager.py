"""The interface between `KVCacheManager` and the manager of each kind of cache group."""

from collections.abc import Sequence
from typing import Protocol

from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.radix_tree import TokenIds


class CacheGroupManager(Protocol):
    """Positions are in pages. `spare` pages must stay available, for running requests to grow.

    Checking is apart from taking, so that no group takes pages unless every group has room.
    """

    def clear(self) -> None:
        """Forget every allocation and cached page."""

    @property
    def appendable_pages(self) -> int:
        """How many page table entries the running requests can add in all."""

    def filter_hits(
        self, ends: Sequence[int], full_pages: list[int], host_keys: list[bytes] | None = None
    ) -> Sequence[int]:
        """Those `ends` of a prefix match at which this group can resume. 0 always stays.

        With `host_keys`, for the offloaded pages that follow `full_pages`, host memory counts too.
        """

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool: ...

    def allocate(self, allocation: PageAllocation) -> None:
        """Add this group's page table, to resume at the allocation's `cached_tokens`."""

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        """Free the pages that no token after the `computed` ones reads."""

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        """How far `extend` can go."""

    def extend(self, allocation: PageAllocation, end: int) -> None: ...

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        """The step being scheduled computes the prompt up to `end`: let others reuse that."""

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        """Leave the `computed` pages in the prefix cache, and free the rest."""
