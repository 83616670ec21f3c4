"""The second cache group, for layers that keep only a window or a recurrent state.

A request holds side pages only near its position. It can go on from a cached prefix wherever the
side pages just before are still saved. Positions here are in pages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.offload import SIDE, HostCache
from outrider_router.kv_cache.side_pages import SidePages

_TOKENS_BETWEEN_STATES = 128  # of an output


@dataclass(slots=True, eq=False)
class Holding:
    """A request's entries in the side table, from `first` to before `end`."""

    first: int
    pages: list[int]
    resumed_at: int
    matched: int  # its full pages came from the tree up to here
    sent_tokens: int
    offered: int = field(init=False)  # for saving, up to here
    last_rolling: int | None = None  # the full page of its output's latest saved state

    def __post_init__(self) -> None:
        self.offered = self.resumed_at

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class SideCache(ABC):
    _reach: int  # how many entries before its own a token may read

    def __init__(self, page_count: int, page_tokens: int) -> None:
        self.page_count = page_count
        self._page_tokens = page_tokens
        self.clear()

    def clear(self, before_eviction: Callable[[list[int]], None] = lambda _: None) -> None:
        self.pages = SidePages(self.page_count, before_eviction)

    def usable(self, matched: list[int]) -> list[int]:
        """The points among the `matched` full pages that a request can go on from."""
        return self._points(full_page in self.pages.saved for full_page in matched)

    def furthest(self, matched: list[int], keys: list[bytes], host: HostCache) -> int:
        """The last point that `recall` could make usable, if the host's `keys` follow `matched`."""
        either = [page in self.pages.saved or host.has(SIDE, host.keys[page]) for page in matched]
        return self._points([*either, *(host.has(SIDE, key) for key in keys)])[-1]

    def recall(self, matched: list[int], host: HostCache) -> None:
        """Loads what the furthest point lacks, if there is room."""
        pages, end = self.pages, self.furthest(matched, [], host)
        needed = matched[max(end - self._reach, 0) : end]
        held = [pages.hold(pages.saved[page]) for page in needed if page in pages.saved]
        missing = [page for page in needed if page not in pages.saved]
        if len(missing) < pages.available:
            keys = [host.keys[page] for page in missing]
            loaded = host.load(SIDE, keys, lambda count: [pages.take() for _ in range(count)])
            for page, full_page in zip(loaded, missing, strict=True):
                pages.save(page, full_page)
            held += loaded
        for page in held:
            pages.let_go(page)

    def open(self, matched: list[int], at: int, sent_tokens: int, spare: int) -> Holding | None:
        """From a `usable` point. None if there is no room."""
        first = max(at - self._reach, 0)
        pages = [self.pages.saved[full_page] for full_page in matched[first:at]]
        if not self._has_room(1 + self.pages.count_idle(pages), spare):
            return None
        own = Holding(first, list(map(self.pages.hold, pages)), at, len(matched), sent_tokens)
        self.extend(own, 0)  # its first chunk may come in a later step
        return own

    def advance(self, own: Holding, full_pages: list[int], settled: int) -> None:
        """Earlier steps compute the tokens of `settled` pages, and all are known to be kept."""
        self._offer(own, full_pages, settled)
        passed = max(settled - self._reach - own.first, 0)
        for page in own.pages[:passed]:
            self.pages.let_go(page)
        del own.pages[:passed]
        own.first += passed

    def close(self, own: Holding, full_pages: list[int], settled: int) -> None:
        self._offer(own, full_pages, settled)
        for page in own.pages:
            self.pages.let_go(page)

    def _points(self, are_saved: Iterable[bool]) -> list[int]:
        points, run = [0], 0
        for end, is_saved in enumerate(are_saved, 1):
            run = run + 1 if is_saved else 0
            if run >= min(self._reach, end):
                points.append(end)
        return points

    def _offer(self, own: Holding, full_pages: list[int], end: int) -> None:
        for index in range(own.offered, end):
            self._save(own, index, full_pages[index])
        own.offered = max(own.offered, end)

    @property
    @abstractmethod
    def growth(self) -> int:
        """How many entries the running requests can add."""

    @abstractmethod
    def extend(self, own: Holding, spare: int) -> bool:
        """Add an entry, unless that would leave no room for `spare` requests to grow."""

    @abstractmethod
    def share(self, own: Holding, full_pages: list[int], end: int) -> None:
        """The step being planned computes a prompt up to `end`."""

    @abstractmethod
    def _has_room(self, pages: int, spare: int) -> bool: ...

    @abstractmethod
    def _save(self, own: Holding, index: int, full_page: int) -> None: ...


class SlidingWindowManager(SideCache):
    def __init__(self, page_count: int, page_tokens: int, window_tokens: int) -> None:
        super().__init__(page_count, page_tokens)
        self._reach = -(-(window_tokens - 1) // page_tokens)

    @property
    def growth(self) -> int:
        return self.pages.available

    def extend(self, own: Holding, spare: int) -> bool:
        if fits := self._has_room(1, spare):
            own.pages.append(self.pages.take())
        return fits

    def share(self, own: Holding, full_pages: list[int], end: int) -> None:
        self._offer(own, full_pages, end)

    def _has_room(self, pages: int, spare: int) -> bool:
        return pages + spare <= self.pages.available

    def _save(self, own: Holding, index: int, full_page: int) -> None:
        self.pages.save(own.pages[index - own.first], full_page)


class StateManager(SideCache):
    """A request's entries repeat one page. Where it changes to another, a state stays behind."""

    _reach = 1
    growth = 2**31

    def extend(self, own: Holding, spare: int) -> bool:
        is_new = own.end == own.resumed_at or (self._is_worth_saving(own) and self.pages.available)
        own.pages.append(self.pages.take() if is_new else self.pages.hold(own.pages[-1]))
        return True

    def share(self, own: Holding, full_pages: list[int], end: int) -> None:
        """The rows of a step run side by side, so only a later step can read its states."""

    def _has_room(self, pages: int, spare: int) -> bool:
        return pages <= self.pages.available

    def _offer(self, own: Holding, full_pages: list[int], end: int) -> None:
        """Whether an entry's state stays behind is known only once the next entry is there."""
        super()._offer(own, full_pages, min(end, own.end - 1))

    def _is_worth_saving(self, own: Holding) -> bool:
        """Where it left an earlier prompt; and near its prompt's and its output's ends, for a next
        turn. Templates often change a turn's last few tokens.
        """
        near_prompt_end = own.sent_tokens // self._page_tokens - 1
        beyond = (own.end - near_prompt_end) * self._page_tokens
        return own.end == own.matched or (beyond >= 0 and beyond % _TOKENS_BETWEEN_STATES == 0)

    def _save(self, own: Holding, index: int, full_page: int) -> None:
        page, following = own.pages[index - own.first : index - own.first + 2]
        if following == page:
            return
        self.pages.save(page, full_page)
        if (index + 1) * self._page_tokens > own.sent_tokens:
            self.pages.forget([] if own.last_rolling is None else [own.last_rolling])
            own.last_rolling = full_page


def side_cache_for(group: pb.CacheGroup, page_count: int) -> SideCache:
    if group.kind == pb.CacheGroup.KIND_WINDOW:
        return SlidingWindowManager(page_count, group.page_tokens, group.window_tokens)
    return StateManager(page_count, group.page_tokens)
