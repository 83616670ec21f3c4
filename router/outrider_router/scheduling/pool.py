"""The KV pages: which are free, which a request holds, and which wait in the prefix tree."""

from dataclasses import dataclass

from outrider_router.scheduling.radix import Node, RadixTree, TokenIds


@dataclass(slots=True, eq=False)
class Lease:
    pages: list[int]
    shared_pages: int  # these lead, belong to the tree and end at `node`; the rest are private
    node: Node
    scope: bytes


class PagePool:
    """Steps run in order, so a page may be handed on while earlier steps still use it."""

    def __init__(self, page_count: int, page_tokens: int, *, prefix_caching: bool = True) -> None:
        self.page_count = page_count
        self.page_tokens = page_tokens
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forget the tree and every lease."""
        self._free = list(reversed(range(self.page_count)))
        self._tree = RadixTree(self.page_tokens)

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def available_pages(self) -> int:
        return len(self._free) + self._tree.evictable_pages

    def cached_tokens(self, tokens: TokenIds, scope: bytes = b"") -> int:
        return self._tree.count_pages(scope, tokens) * self.page_tokens

    def lease(
        self, tokens: TokenIds, spare_pages: int = 0, *, scope: bytes = b"", reuse: bool = True
    ) -> Lease | None:
        """Pages for all of `tokens`, or None if they would leave under `spare_pages`."""
        # The last token is always computed: sampling needs its logits.
        node, shared = self._tree.pin(scope, tokens[: -1 if reuse else 0])
        fresh_count = -(-len(tokens) // self.page_tokens) - len(shared)
        if fresh_count + spare_pages > self.available_pages:
            self._tree.unpin(node)
            return None
        return Lease(shared + self._take(fresh_count), len(shared), node, scope)

    def grow(self, lease: Lease) -> bool:
        """Add a page, unless there is none."""
        if self.available_pages == 0:
            return False
        lease.pages += self._take(1)
        return True

    def share(self, lease: Lease, tokens: TokenIds, computed_tokens: int) -> None:
        """Let others use the whole pages among the first `computed_tokens`."""
        start, end = lease.shared_pages, computed_tokens // self.page_tokens
        if self._prefix_caching and start < end:
            run = tokens[start * self.page_tokens : end * self.page_tokens]
            if node := self._tree.extend(lease.node, lease.scope, run, lease.pages[start:end]):
                lease.node, lease.shared_pages = node, end

    def release(self, lease: Lease, tokens: TokenIds, computed_tokens: int) -> None:
        """Leave the computed pages in the tree, and free the rest."""
        # Another request may have put the same tokens there first. Ours are then spare copies.
        node, in_tree = self._tree.pin(lease.scope, tokens[:computed_tokens])
        self._tree.unpin(lease.node)
        self._free += lease.pages[lease.shared_pages : len(in_tree)]
        lease.node, lease.shared_pages = node, len(in_tree)
        self.share(lease, tokens, computed_tokens)
        self._tree.unpin(lease.node)
        self._free += lease.pages[lease.shared_pages :]

    def _take(self, count: int) -> list[int]:
        if count > len(self._free):
            self._free += self._tree.evict(count - len(self._free))
        return [self._free.pop() for _ in range(count)]
