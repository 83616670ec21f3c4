"""Prefix hits that end within a page, which is then copied (copy-on-write).

They are for an image's end: without one, the whole image may have to be computed again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.groups.full_attention import FullAttentionManager
from outrider_router.kv_cache.radix_tree import Node, TokenIds


class PartialHit(NamedTuple):
    """The `tokens` of whole pages in the tree, within the last of which a prompt diverges."""

    tokens: TokenIds
    common_tokens: int


class PartialHits:
    """Finds partial hits, and keeps the sources of their copies until the next step."""

    def __init__(self, full: FullAttentionManager, *, is_enabled: bool) -> None:
        self._full = full
        self._is_enabled = is_enabled
        # Of the step being scheduled. It copies before it writes.
        self._writers: list[PageAllocation] = []
        self._sources: list[tuple[Node, dict[int, int]]] = []  # with each cache group's page

    def begin_step(self) -> bool:
        """Returns whether pages have become available."""
        sources, self._sources, self._writers = self._sources, [], []
        for node, pages in sources:
            self._release(node, pages)
        return bool(sources)

    def note_writer(self, allocation: PageAllocation) -> None:
        self._writers.append(allocation)

    def find(
        self, pages: int, scope: bytes, tokens: TokenIds, ends: Sequence[int]
    ) -> PartialHit | None:
        """For the last of the `ends` that lies in the page after so many `pages`."""
        size = self._full.page_tokens
        for end in reversed(ends) if self._is_enabled else ():
            is_near = 0 < end - pages * size < size and end <= len(tokens)
            if is_near and (cached := self._full.tree.complete(scope, tokens[:end])):
                return PartialHit(cached, end)
        return None

    def allocate(
        self,
        allocation: PageAllocation,
        tokens: TokenIds,
        ends: Sequence[int],
        resume_at: Callable[[int], bool],
    ) -> bool:
        """Complete a prefix match so that each group's first new page is a copy, if possible."""
        full, index = self._full, allocation.shared_pages
        if (hit := self.find(index, allocation.scope, tokens, ends)) is None:
            return False
        source = full.tree.find(allocation.scope, hit.tokens)[-1]
        is_being_written = any(source in writer.pages for writer in self._writers)
        if is_being_written or any(source not in pool.cached for pool in full.pools):
            return False
        sources = dict.fromkeys(full.groups, source)
        sources |= {pool.group: pool.ref(pool.cached[source]) for pool in full.pools}
        node, _ = full.tree.pin(allocation.scope, hit.tokens)
        if not resume_at(hit.common_tokens):
            self._release(node, sources)
            return False
        self._sources.append((node, sources))
        for group, table in allocation.tables.items():
            target = table.pages[index - table.first]
            allocation.copies.append(pb.PageCopy(group=group, source=sources[group], target=target))
        return True

    def _release(self, node: Node, pages: dict[int, int]) -> None:
        self._full.tree.unpin(node)
        for pool in self._full.pools:
            pool.unref([pages[pool.group]])
