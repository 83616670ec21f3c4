"""The prompt logprobs of cached pages, so that a scored prompt can reuse the prefix cache."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from outrider_proto import generate_pb2 as pb

CAPACITY_BYTES = 64 << 20
_ENTRY_BYTES = 256  # of Python's objects
_LOGPROB_BYTES = 8  # with its token id


@dataclass(slots=True)
class PageScores:
    """The prompt logprobs of one page. Like its KV, they depend on nothing after the page."""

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
        self._scores: OrderedDict[int, PageScores] = OrderedDict()

    def reusable_tokens(self, pages: list[int], top_count: int) -> int:
        """How much of a prompt that begins with these cached pages needs no scoring again.

        The last page with scores is computed again: its logits score the first token after it.
        """
        count = 0
        for page in pages:
            if not self._has(page, top_count):
                break
            count += 1
        return max(count - 1, 0) * self.page_tokens

    def get(self, pages: list[int]) -> list[PageScores]:
        return [self._scores[page] for page in pages]

    def put(self, pages: list[int], last: list[PageScores]) -> None:
        """A prompt's leading `pages` are in use, and these are the scores of the `last` of them."""
        for page, scores in zip(pages[len(pages) - len(last) :], last, strict=True):
            if not self._has(page, scores.top_count):
                self.forget([page])
                self._scores[page] = scores
                self.used_bytes += self._size(scores)
        for page in reversed(pages):  # so that a prefix outlasts what follows it
            if page in self._scores:
                self._scores.move_to_end(page)
        while self.used_bytes > self._capacity_bytes:
            self.forget([next(iter(self._scores))])

    def forget(self, pages: Iterable[int]) -> None:
        for page in pages if self._scores else ():
            if (scores := self._scores.pop(page, None)) is not None:
                self.used_bytes -= self._size(scores)

    def move_pages(self, targets: Mapping[int, int]) -> None:
        self._scores = OrderedDict((targets.get(p, p), one) for p, one in self._scores.items())

    def _has(self, page: int, top_count: int) -> bool:
        return page in self._scores and self._scores[page].top_count >= top_count

    def _size(self, scores: PageScores) -> int:
        return _ENTRY_BYTES + self.page_tokens * (1 + scores.top_count) * _LOGPROB_BYTES


class Scoring:
    """One row's scores: cached ones up to the token at `start`, and the shard's after it.

    A page's scores enter the cache, empty, in the step that computes them. Results are taken in
    the order scheduled, so they are filled in before the result of any row that reuses them.
    """

    def __init__(self, cache: ScoreCache, pages: list[int], start: int, top_count: int) -> None:
        self._cache = cache
        self._start = start
        self._top_count = top_count
        self._cached = cache.get(pages[: start // cache.page_tokens + 1] if start else [])
        self._first_fresh = self._shared = len(self._cached)  # in pages
        self._fresh: dict[int, PageScores] = defaultdict(partial(PageScores, top_count))

    def share(self, pages: list[int], page_count: int) -> None:
        """The first `page_count` are in the tree, and scheduled steps compute them."""
        fresh = [self._fresh[index] for index in range(self._shared, page_count)]
        self._cache.put(pages[:page_count], fresh)
        self._shared = max(self._shared, page_count)

    def take_cached(self) -> pb.RowExtras | None:
        """The cached scores: once, with the row's first result."""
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
        """Take each of the row's results, even if its request has ended."""
        size, position = self._cache.page_tokens, extras.prompt_position
        end = position + len(extras.prompt_logprobs)
        for index in range(max(position // size, self._first_fresh), -(-end // size)):
            span = slice(max(index * size - position, 0), (index + 1) * size - position)
            self._fresh[index].packed += pb.RowExtras(
                prompt_logprobs=extras.prompt_logprobs[span], prompt_top=extras.prompt_top[span]
            ).SerializeToString()
