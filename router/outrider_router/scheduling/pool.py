"""The KV pages: which are free, which a request holds, and which wait in the prefix tree."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduling.host_cache import FULL, SIDE, HostCache
from outrider_router.scheduling.lease import Lease
from outrider_router.scheduling.partial_hits import PartialHits
from outrider_router.scheduling.radix import Node, RadixTree, TokenIds
from outrider_router.scheduling.side_cache import SideCache

# So many of the next pages to be evicted are saved ahead, so that no pass waits for the copy.
_MOST_SAVED_AHEAD = 4096


class PagePool:
    """Steps run in order, so a page may be handed on while earlier steps still use it."""

    def __init__(
        self,
        page_count: int,
        page_tokens: int,
        *,
        prefix_caching: bool = True,
        side: SideCache | None = None,
        host: HostCache | None = None,
    ) -> None:
        self.page_count = page_count
        self.page_tokens = page_tokens
        self.side = side
        self.host = host
        self.returns = 0  # rises when pages come back
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forget the tree and every lease."""
        self._free = list(reversed(range(self.page_count)))
        self._tree = RadixTree(self.page_tokens)
        self._partial = PartialHits(self._tree, self.side, self.page_tokens)
        self._taken_pages = 0  # since pages were last saved ahead
        if self.side:
            self.side.clear(self._save_side_pages)
        if self.host:
            self.host.clear()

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

    def cached_tokens(self, tokens: TokenIds, scope: bytes = b"", ends: Sequence[int] = ()) -> int:
        """On the device or in host memory. `ends` are as in `lease`."""
        found = self._tree.find(scope, tokens)
        on_host = self.host.following(found, scope, tokens) if self.host else ()
        if twin := self._partial.find(len(found) + len(on_host), scope, tokens[:-1], ends):
            return twin.common_tokens
        return (len(found) + len(on_host)) * self.page_tokens

    def begin_step(self) -> None:
        self.returns += self._partial.begin_step()

    @property
    def is_loading(self) -> bool:
        return self.host is not None and self.host.loaded_pages < self.host.asked_pages

    def take_transfers(self) -> list[pb.Transfer]:
        """For the step that is being planned."""
        if self.host is None:
            return []
        ahead = min(self.page_count // 4, self.host.page_counts[FULL] // 4, _MOST_SAVED_AHEAD)
        if self._taken_pages > ahead // 8 and not self.is_loading:
            self._taken_pages = 0
            doomed = islice(self._tree.evictable(), max(ahead - len(self._free), 0))
            self.host.save(FULL, ((page, page) for page in doomed))
        return self.host.take_transfers()

    def lease(
        self,
        tokens: TokenIds,
        spare_pages: int = 0,
        *,
        scope: bytes = b"",
        reuse: bool = True,
        may_start_at: Callable[[int], bool] = lambda position: True,
        ends: Sequence[int] = (),
    ) -> Lease | None:
        """Pages for all of `tokens`, or None if they would leave under `spare_pages`.

        A hit is whole pages, but it may go on to one of the `ends`: that is worth copying a page.
        """
        # The last token is always computed: sampling needs its logits.
        node, shared = self._tree.pin(scope, reusable := tokens[: -1 if reuse else 0])
        page_count = -(-len(tokens) // self.page_tokens)
        if page_count - len(shared) + spare_pages <= self.available_pages:
            node, shared = self._recall(node, shared, scope, reusable)
            usable = self.side.usable(shared) if self.side else range(len(shared) + 1)
            open_at = partial(self._open, node, shared, scope, len(tokens), spare_pages)
            # The source of a copy is one more page to hold.
            has_room = page_count - len(shared) + spare_pages < self.available_pages
            if has_room and usable[-1] == len(shared):
                twin = self._partial.find(len(shared), scope, reusable, ends)
                if twin and (lease := self._partial.open(twin, open_at)):
                    return lease
            points = (end * self.page_tokens for end in reversed(usable))
            if lease := open_at(next(filter(may_start_at, points))):
                return lease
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
        self._partial.note_writer(lease)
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
        lease.pages[: len(in_tree)] = in_tree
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
                if self.host:
                    self.host.name(lease.pages[start:end], lease.pages[:start], lease.scope, tokens)

    def _open(
        self, node: Node, shared: list[int], scope: bytes, length: int, spare: int, start: int
    ) -> Lease | None:
        side = None
        if self.side and not (
            side := self.side.open(shared, start // self.page_tokens, length, spare)
        ):
            return None
        pages = shared + self._take(-(-length // self.page_tokens) - len(shared))
        return Lease(pages, len(shared), node, scope, start, side)

    def _recall(
        self, node: Node, shared: list[int], scope: bytes, tokens: TokenIds
    ) -> tuple[Node, list[int]]:
        """Lengthens a pinned prefix by what host memory has of `tokens`."""
        if (host := self.host) is None:
            return node, shared
        keys = host.following(shared, scope, tokens)
        if self.side:
            del keys[max(self.side.furthest(shared, keys, host) - len(shared), 0) :]
        if keys:
            pages = host.load(FULL, keys, self._take)
            host.keys.update(zip(pages, keys, strict=True))
            run = tokens[len(shared) * self.page_tokens :][: len(pages) * self.page_tokens]
            shared = shared + pages
            longer = self._tree.extend(node, scope, run, pages)
            assert longer is not None
            node = longer
        if self.side:
            self.side.recall(shared, host)
        return node, shared

    def _take(self, count: int) -> list[int]:
        self._taken_pages += count
        if count > len(self._free):
            evicted = self._tree.evict(count - len(self._free))
            if self.host:
                self.host.save(FULL, zip(evicted, evicted, strict=True))
                self._save_side_pages(evicted)
            self._set_free(evicted)
        return [self._free.pop() for _ in range(count)]

    def _save_side_pages(self, full_pages: list[int]) -> None:
        if self.host and self.side:
            saved = self.side.pages.saved
            self.host.save(SIDE, ((page, saved[page]) for page in full_pages if page in saved))

    def _set_free(self, pages: list[int]) -> None:
        self._free += pages
        if self.side:
            self.side.pages.forget(pages)
        if self.host:
            self.host.forget(pages)
