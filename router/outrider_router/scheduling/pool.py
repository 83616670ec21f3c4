"""The KV pages: which are free, which a request holds, and which wait in the prefix tree."""

from collections.abc import Callable
from dataclasses import dataclass

from outrider_router.scheduling.radix import Node, RadixTree, TokenIds
from outrider_router.scheduling.side_cache import Holding, SideCache


@dataclass(slots=True, eq=False)
class Lease:
    pages: list[int]
    shared_pages: int  # these lead, belong to the tree and end at `node`; the rest are private
    node: Node
    scope: bytes
    # At admission. Shared pages beyond these are computed again: for their side pages, or with the
    # rest of their image.
    cached_pages: int
    side: Holding | None = None
    _told: tuple[int, int] = (0, 0)

    def take_news(self) -> list[tuple[int, list[int]]]:
        """For each cache group, the pages added since the last call, and the first one's index."""
        side, (told, told_side) = self.side, self._told
        self._told = len(self.pages), side.end if side else 0
        news = [(told, self.pages[told:])]
        if side:
            start = max(told_side, side.first)
            news.append((start, side.pages[start - side.first :]))
        return news


class PagePool:
    """Steps run in order, so a page may be handed on while earlier steps still use it."""

    def __init__(
        self,
        page_count: int,
        page_tokens: int,
        *,
        prefix_caching: bool = True,
        side: SideCache | None = None,
    ) -> None:
        self.page_count = page_count
        self.page_tokens = page_tokens
        self.side = side
        self.returns = 0  # rises when pages come back
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forget the tree and every lease."""
        self._free = list(reversed(range(self.page_count)))
        self._tree = RadixTree(self.page_tokens)
        if self.side:
            self.side.clear()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def available_pages(self) -> int:
        return len(self._free) + self._tree.evictable_pages

    @property
    def growth(self) -> int:
        """How many calls to `grow` are sure to succeed."""
        return min(self.available_pages, self.side.growth) if self.side else self.available_pages

    def cached_tokens(self, tokens: TokenIds, scope: bytes = b"") -> int:
        return self._tree.count_pages(scope, tokens) * self.page_tokens

    def lease(
        self,
        tokens: TokenIds,
        spare_pages: int = 0,
        *,
        scope: bytes = b"",
        reuse: bool = True,
        may_start_at: Callable[[int], bool] = lambda position: True,
    ) -> Lease | None:
        """Pages for all of `tokens`, or None if they would leave under `spare_pages`."""
        # The last token is always computed: sampling needs its logits.
        node, shared = self._tree.pin(scope, tokens[: -1 if reuse else 0])
        fresh_count = -(-len(tokens) // self.page_tokens) - len(shared)
        if fresh_count + spare_pages <= self.available_pages:
            usable = self.side.usable(shared) if self.side else range(len(shared) + 1)
            at = next(end for end in reversed(usable) if may_start_at(end * self.page_tokens))
            side = self.side.open(shared, at, len(tokens), spare_pages) if self.side else None
            if side or not self.side:
                return Lease(shared + self._take(fresh_count), len(shared), node, scope, at, side)
        self._tree.unpin(node)
        return None

    def cover(self, lease: Lease, start: int, end: int, spare_pages: int = 0) -> int:
        """Side pages for the tokens from `start` to `end`. Gives the end that they reach."""
        if not (self.side and lease.side):
            return end
        before = self.side.pages.available
        self.side.advance(lease.side, lease.pages, start // self.page_tokens)
        while lease.side.end * self.page_tokens < end and self.side.extend(lease.side, spare_pages):
            pass
        self.returns += self.side.pages.available > before
        return min(end, lease.side.end * self.page_tokens)

    def grow(self, lease: Lease, settled_tokens: int = 0) -> bool:
        """Add a page, unless there is none."""
        end = (len(lease.pages) + 1) * self.page_tokens
        if self.available_pages == 0 or self.cover(lease, settled_tokens, end) < end:
            return False
        lease.pages += self._take(1)
        return True

    def share(self, lease: Lease, tokens: TokenIds, computed_tokens: int) -> None:
        """Let others use the whole pages among the first `computed_tokens`."""
        self._add_to_tree(lease, tokens, computed_tokens // self.page_tokens)
        if self.side and lease.side:
            self.side.share(lease.side, lease.pages, computed_tokens // self.page_tokens)

    def release(self, lease: Lease, tokens: TokenIds, computed_tokens: int) -> None:
        """Leave the computed pages in the tree, and free the rest."""
        computed = computed_tokens // self.page_tokens
        whole = max(computed, lease.shared_pages)
        # Another request may have put the same tokens there first. Ours are then spare copies.
        node, in_tree = self._tree.pin(lease.scope, tokens[: whole * self.page_tokens])
        self._tree.unpin(lease.node)
        spare = lease.pages[lease.shared_pages : len(in_tree)]
        if self.side and lease.side:
            self.side.close(lease.side, lease.pages, computed)
            for ours, theirs in zip(spare, in_tree[lease.shared_pages :], strict=True):
                self.side.pages.move(ours, theirs)
        lease.node, lease.shared_pages = node, len(in_tree)
        self._add_to_tree(lease, tokens, whole)
        self._tree.unpin(lease.node)
        self._set_free(spare + lease.pages[lease.shared_pages :])
        self.returns += 1

    def _add_to_tree(self, lease: Lease, tokens: TokenIds, end: int) -> None:
        start = lease.shared_pages
        if self._prefix_caching and start < end:
            run = tokens[start * self.page_tokens : end * self.page_tokens]
            if node := self._tree.extend(lease.node, lease.scope, run, lease.pages[start:end]):
                lease.node, lease.shared_pages = node, end

    def _take(self, count: int) -> list[int]:
        if count > len(self._free):
            self._set_free(self._tree.evict(count - len(self._free)))
        return [self._free.pop() for _ in range(count)]

    def _set_free(self, pages: list[int]) -> None:
        self._free += pages
        if self.side:
            self.side.pages.forget(pages)
