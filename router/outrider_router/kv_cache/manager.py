"""The KV pages: which are free, which a request holds, and which wait in the prefix tree."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.offload import FULL, SIDE, HostCache
from outrider_router.kv_cache.partial_hits import PartialHits
from outrider_router.kv_cache.radix_tree import Node, RadixTree, TokenIds
from outrider_router.kv_cache.score_cache import ScoreCache
from outrider_router.kv_cache.side_cache import SideCache

# So many of the next pages to be evicted are saved ahead, so that no pass waits for the copy.
_MOST_SAVED_AHEAD = 4096


class _Match(NamedTuple):
    """A lease in the making: the tree's `pages` that it begins with, pinned at `node`."""

    node: Node
    pages: list[int]
    scope: bytes
    token_count: int  # all that it is for
    spare_pages: int  # that it must leave
    rescored_pages: int = 0  # the last so many of `pages` are computed again, for their scores


class KVCacheManager:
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
        self.scores = ScoreCache(self.page_tokens)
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
        """On the device or in host memory. `ends` are as in `allocation`."""
        found = self._tree.find(scope, tokens)
        on_host = self.host.following(found, scope, tokens) if self.host else ()
        if twin := self._partial.find(len(found) + len(on_host), scope, tokens[:-1], ends):
            return twin.common_tokens
        return (len(found) + len(on_host)) * self.page_tokens

    def scored_tokens(self, tokens: TokenIds, scope: bytes, top_count: int) -> int:
        """As `cached_tokens`, for a prompt that is to be scored with so many top tokens."""
        return self.scores.reusable_tokens(self._tree.find(scope, tokens[:-1]), top_count)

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

    def allocation(
        self,
        tokens: TokenIds,
        spare_pages: int = 0,
        *,
        scope: bytes = b"",
        top_count: int | None = None,
        may_start_at: Callable[[int], bool] = lambda position: True,
        ends: Sequence[int] = (),
    ) -> PageAllocation | None:
        """Pages for all of `tokens`, or None if they would leave under `spare_pages`.

        A hit is whole pages, but it may go on to one of the `ends`: that is worth copying a page.
        With a `top_count` the tokens are to be scored, and the hit ends where their scores do.
        """
        # The last token is always computed: sampling needs its logits.
        node, shared = self._tree.pin(scope, reusable := tokens[:-1])
        match = _Match(node, shared, scope, len(tokens), spare_pages)
        allocation = None
        if self._surplus_pages(match) >= 0:
            if top_count is None:
                match = self._recall(match, reusable)
            else:
                scored_pages = self.scores.reusable_tokens(shared, top_count) // self.page_tokens
                match = match._replace(rescored_pages=len(shared) - scored_pages)
            hit = match.pages[: len(match.pages) - match.rescored_pages]
            usable = self.side.usable(hit) if self.side else range(len(hit) + 1)
            if top_count is None and usable[-1] == len(hit):
                allocation = self._open_within_a_page(match, reusable, ends)
            points = (end * self.page_tokens for end in reversed(usable))
            allocation = allocation or self._open(match, next(filter(may_start_at, points)))
        if allocation is None:
            self._tree.unpin(match.node)
        return allocation

    def cover(self, allocation: PageAllocation, start: int, end: int, spare_pages: int = 0) -> int:
        """Side pages for the tokens from `start` to `end`. Gives the end that they reach."""
        if not (self.side and allocation.side):
            return end
        before = self.side.pages.available
        self.side.advance(allocation.side, allocation.pages, start // self.page_tokens)
        while allocation.side.end * self.page_tokens < end and self.side.extend(
            allocation.side, spare_pages
        ):
            pass
        self.returns += self.side.pages.available > before
        return min(end, allocation.side.end * self.page_tokens)

    def grow(self, allocation: PageAllocation, settled_tokens: int = 0) -> bool:
        """Add a page, unless there is none."""
        end = (len(allocation.pages) + 1) * self.page_tokens
        if self.available_pages == 0 or self.cover(allocation, settled_tokens, end) < end:
            return False
        allocation.pages += self._take(1)
        return True

    def share(self, allocation: PageAllocation, tokens: TokenIds, computed_tokens: int) -> None:
        """Let others use the whole pages among the first `computed_tokens`."""
        self._partial.note_writer(allocation)
        self._add_to_tree(allocation, tokens, computed_tokens // self.page_tokens)
        if self.side and allocation.side:
            self.side.share(allocation.side, allocation.pages, computed_tokens // self.page_tokens)

    def release(self, allocation: PageAllocation, tokens: TokenIds, computed_tokens: int) -> None:
        """Leave the computed pages in the tree, and free the rest."""
        computed = computed_tokens // self.page_tokens
        whole = max(computed, allocation.shared_pages)
        # Another request may have put the same tokens there first. Ours are then spare copies.
        node, in_tree = self._tree.pin(allocation.scope, tokens[: whole * self.page_tokens])
        self._tree.unpin(allocation.node)
        spare = allocation.pages[allocation.shared_pages : len(in_tree)]
        if self.side and allocation.side:
            self.side.close(allocation.side, allocation.pages, computed)
            for ours, theirs in zip(spare, in_tree[allocation.shared_pages :], strict=True):
                self.side.pages.move(ours, theirs)
        allocation.node, allocation.shared_pages = node, len(in_tree)
        allocation.pages[: len(in_tree)] = in_tree
        self._add_to_tree(allocation, tokens, whole)
        self._tree.unpin(allocation.node)
        self._set_free(spare + allocation.pages[allocation.shared_pages :])
        self.returns += 1

    def _add_to_tree(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        start = allocation.shared_pages
        if self._prefix_caching and start < end:
            run = tokens[start * self.page_tokens : end * self.page_tokens]
            if node := self._tree.extend(
                allocation.node, allocation.scope, run, allocation.pages[start:end]
            ):
                allocation.node, allocation.shared_pages = node, end
                if self.host:
                    self.host.name(
                        allocation.pages[start:end],
                        allocation.pages[:start],
                        allocation.scope,
                        tokens,
                    )

    def _own_pages(self, match: _Match) -> int:
        return -(-match.token_count // self.page_tokens) - len(match.pages)

    def _surplus_pages(self, match: _Match) -> int:
        return self.available_pages - self._own_pages(match) - match.spare_pages

    def _open_within_a_page(
        self, match: _Match, tokens: TokenIds, ends: Sequence[int]
    ) -> PageAllocation | None:
        twin = self._partial.find(len(match.pages), match.scope, tokens, ends)
        # The source of the copy is one more page to hold.
        if twin is None or self._surplus_pages(match) < 1:
            return None
        return self._partial.open(twin, partial(self._open, match))

    def _open(self, match: _Match, start: int) -> PageAllocation | None:
        """None if the side cache has no room."""
        side, first_page = None, start // self.page_tokens
        if self.side:
            hit = match.pages[: len(match.pages) - match.rescored_pages]
            side = self.side.open(hit, first_page, match.token_count, match.spare_pages)
            if side is None:
                return None
        pages = match.pages + self._take(self._own_pages(match))
        return PageAllocation(pages, len(match.pages), match.node, match.scope, start, side)

    def _recall(self, match: _Match, tokens: TokenIds) -> _Match:
        """Lengthens it by what host memory has of `tokens`."""
        if (host := self.host) is None:
            return match
        keys, known = host.following(match.pages, match.scope, tokens), len(match.pages)
        if self.side:
            del keys[max(self.side.furthest(match.pages, keys, host) - known, 0) :]
        if keys:
            pages = host.load(FULL, keys, self._take)
            host.keys.update(zip(pages, keys, strict=True))
            run = tokens[known * self.page_tokens :][: len(pages) * self.page_tokens]
            longer = self._tree.extend(match.node, match.scope, run, pages)
            assert longer is not None
            match = match._replace(node=longer, pages=match.pages + pages)
        if self.side:
            self.side.recall(match.pages, host)
        return match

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
        self.scores.forget(pages)
        if self.side:
            self.side.pages.forget(pages)
        if self.host:
            self.host.forget(pages)
