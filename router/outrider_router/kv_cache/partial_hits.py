"""Prefix hits that end within a page, which is then copied.

They are for an image's end: without it, the whole image may have to be computed again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.radix_tree import Node, RadixTree, TokenIds
from outrider_router.kv_cache.side_cache import SideCache, StateManager


class Twin(NamedTuple):
    """Whole pages in the tree, from the last of which a prompt parts."""

    scope: bytes
    tokens: TokenIds
    common_tokens: int


class PartialHits:
    def __init__(self, tree: RadixTree, side: SideCache | None, page_tokens: int) -> None:
        self._tree = tree
        self._side = side
        self._page_tokens = page_tokens
        # Of the step that is being planned. It copies before it writes.
        self._writers: list[PageAllocation] = []
        self._sources: list[tuple[Node, list[int]]] = []

    def begin_step(self) -> bool:
        """Whether pages have come back."""
        sources, self._sources, self._writers = self._sources, [], []
        for node, pages in sources:
            self._let_go(node, pages)
        return bool(sources)

    def note_writer(self, allocation: PageAllocation) -> None:
        self._writers.append(allocation)

    def find(self, pages: int, scope: bytes, tokens: TokenIds, ends: Sequence[int]) -> Twin | None:
        """For the last of the `ends` that lies in the page after so many `pages`."""
        for end in () if isinstance(self._side, StateManager) else reversed(ends):
            is_near = 0 < end - pages * self._page_tokens < self._page_tokens and end <= len(tokens)
            if is_near and (theirs := self._tree.complete(scope, tokens[:end])):
                return Twin(scope, theirs, end)
        return None

    def open(
        self, twin: Twin, open_at: Callable[[int], PageAllocation | None]
    ) -> PageAllocation | None:
        """A lease whose first own pages are copies. Their sources are held for this step."""
        sources = self._tree.find(twin.scope, twin.tokens)[-1:]
        if any(sources[0] in allocation.pages for allocation in self._writers):
            return None
        if self._side:
            if (side_page := self._side.pages.saved.get(sources[0])) is None:
                return None
            sources.append(self._side.pages.hold(side_page))
        node, _ = self._tree.pin(twin.scope, twin.tokens)
        if (allocation := open_at(twin.common_tokens)) is None:
            self._let_go(node, sources)
            return None
        self._sources.append((node, sources))
        targets = [
            allocation.pages[allocation.shared_pages],
            *(allocation.side.pages[-1:] if allocation.side else ()),
        ]
        for group, (source, target) in enumerate(zip(sources, targets, strict=True)):
            allocation.copies.append(pb.PageCopy(group=group, source=source, target=target))
        return allocation

    def _let_go(self, node: Node, pages: list[int]) -> None:
        self._tree.unpin(node)
        if self._side:
            self._side.pages.let_go(pages[1])
