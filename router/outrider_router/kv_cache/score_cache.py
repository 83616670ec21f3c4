"""The prompt logprobs of cached pages, so that a scored prompt can reuse the prefix cache."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from outrider_proto import generate_pb2 as pb

CAPACITY_BYTES = 64 << 20
_ENTRY_BYTES = 256  # of Python's objects
_LOGPROB_BYTES = 8  # with its token id


@dataclass(slots=True)
class PageScores:
    """Those of a page's own tokens. Like its KV, they depend on nothing that follows the page."""

    top_count: int
    packed: bytes = b""  # a serialized `RowExtras`; joining such bytes joins their lists


class ScoreCache:
    """Scores are kept under their page in the radix tree, which tells scopes and images apart.

    They go when that page is freed, or when they are the least recently used of too many.
    """

    def __init__(self, page_tokens: int, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self.page_tokens = page_tokens
        self.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._kept: OrderedDict[int, PageScores] = OrderedDict()

    def reusable_tokens(self, pages: list[int], top_count: int) -> int:
        """Of a prompt that begins with these pages of the tree.

        The last page with scores is computed again: its logits score the first token after it.
        """
        count = 0
        for page in pages:
            if not self._has(page, top_count):
                break
            count += 1
        return max(count - 1, 0) * self.page_tokens

    def get(self, pages: list[int]) -> list[PageScores]:
        return [self._kept[page] for page in pages]

    def put(self, pages: list[int], last: list[PageScores]) -> None:
        """A prompt's leading `pages` are in use, and these are the scores of the `last` of them."""
        for page, scores in zip(pages[len(pages) - len(last) :], last, strict=True):
            if not self._has(page, scores.top_count):
                self.forget([page])
                self._kept[page] = scores
                self.used_bytes += self._size(scores)
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            if page in self._kept:
                self._kept.move_to_end(page)
        while self.used_bytes > self._capacity_bytes:
            self.forget([next(iter(self._kept))])

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages if self._kept else ():
            if (scores := self._kept.pop(page, None)) is not None:
                self.used_bytes -= self._size(scores)

    def _has(self, page: int, top_count: int) -> bool:
        return page in self._kept and self._kept[page].top_count >= top_count

    def _size(self, scores: PageScores) -> int:
        return _ENTRY_BYTES + self.page_tokens * (1 + scores.top_count) * _LOGPROB_BYTES


class Scoring:
    """One row's scores: cached ones up to the token at `start`, and the shard's after it.

    A page's scores enter the cache, empty, in the plan that computes them. Results are taken in
    the order planned, so they are filled in before any row that reuses them gets its own.
    """

    def __init__(self, cache: ScoreCache, pages: list[int], start: int, top_count: int) -> None:
        self._cache = cache
        self._start = start
        self._top_count = top_count
        self._cached = cache.get(pages[: start // cache.page_tokens + 1] if start else [])
        self._first_own = self._shared = len(self._cached)  # in pages
        self._own: dict[int, PageScores] = defaultdict(partial(PageScores, top_count))

    def share(self, pages: list[int], page_count: int) -> None:
        """The first `page_count` are in the tree, and steps that are planned compute them."""
        fresh = [self._own[index] for index in range(self._shared, page_count)]
        self._cache.put(pages[:page_count], fresh)
        self._shared = max(self._shared, page_count)

    def take_cached(self) -> pb.RowExtras | None:
        """Once, with the row's first result."""
        cached, self._cached = self._cached, []
        if not cached:
            return None
        extras = pb.RowExtras.FromString(b"".join(scores.packed for scores in cached))
        extras.prompt_position = 1
        del extras.prompt_logprobs[self._start :], extras.prompt_top[self._start :]
        if any(scores.top_count > self._top_count for scores in cached):
            for top in extras.prompt_top:
                del top.token_ids[self._top_count :], top.logprobs[self._top_count :]
        return extras

    def keep(self, extras: pb.RowExtras) -> None:
        """Each of the row's results, even if its request has ended."""
        size, position = self._cache.page_tokens, extras.prompt_position
        end = position + len(extras.prompt_logprobs)
        for index in range(max(position // size, self._first_own), -(-end // size)):
            span = slice(max(index * size - position, 0), (index + 1) * size - position)
            self._own[index].packed += pb.RowExtras(
                prompt_logprobs=extras.prompt_logprobs[span], prompt_top=extras.prompt_top[span]
            ).SerializeToString()
