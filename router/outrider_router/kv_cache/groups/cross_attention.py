"""The pages of cross-attention: the keys and values of an encoder-decoder's inputs."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from outrider_router.kv_cache.allocation import EncoderKey, PageAllocation, PageTable
from outrider_router.kv_cache.groups.group_manager import CacheGroupManager
from outrider_router.kv_cache.radix_tree import TokenIds

_NO_LIMIT = 2**32


@dataclass(slots=True)
class _Entry:
    pages: list[int]
    users: int = 0
    is_written: bool = False  # or will be, by a step that is scheduled


class CrossAttentionManager(CacheGroupManager):
    """An input has its pages whole, and all requests with that input share them.

    They never grow. Once no request holds them they stay cached, and the least recently used go
    first. A request without an input, such as the probe after a crash, takes none.
    """

    def __init__(self, group: int, page_count: int, page_tokens: int, *, caches: bool) -> None:
        self.group = group
        self.page_count = page_count
        self._page_tokens = page_tokens
        self._caches = caches
        self.clear()

    def clear(self) -> None:
        self.attended_tokens = 0  # by all the running requests
        self._free = list(reversed(range(self.page_count)))
        self._entries: dict[EncoderKey, _Entry] = {}
        self._idle: OrderedDict[EncoderKey, None] = OrderedDict()
        self._idle_pages = 0

    @property
    def available(self) -> int:
        return len(self._free) + self._idle_pages

    @property
    def appendable_pages(self) -> int:
        return _NO_LIMIT

    def __contains__(self, key: EncoderKey) -> bool:
        return key in self._entries

    def take_unwritten(self, allocation: PageAllocation) -> list[int]:
        """The pages that the step being scheduled must run the encoder for, if any."""
        if (key := allocation.encoder_key) is None or (entry := self._entries[key]).is_written:
            return []
        entry.is_written = True
        return entry.pages

    def filter_hits(
        self, ends: Sequence[int], full_pages: list[int], host_keys: list[bytes] | None = None
    ) -> Sequence[int]:
        return ends

    def can_allocate(self, allocation: PageAllocation, spare: int) -> bool:
        key = allocation.encoder_key
        return key is None or key in self._entries or self._pages_for(key) <= self.available

    def allocate(self, allocation: PageAllocation) -> None:
        if (key := allocation.encoder_key) is None:
            return
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = _Entry(self._take(self._pages_for(key)))
        elif not entry.users:
            self._leave_idle(key)
        entry.users += 1
        self.attended_tokens += key.token_count
        allocation.tables[self.group] = PageTable(entry.pages)

    def free_skipped(self, allocation: PageAllocation, computed: int) -> None:
        """Every token reads every page."""

    def max_end(self, allocation: PageAllocation, spare: int) -> int:
        return _NO_LIMIT

    def extend(self, allocation: PageAllocation, end: int) -> None:
        """The output takes none of these pages."""

    def cache(self, allocation: PageAllocation, tokens: TokenIds, end: int) -> None:
        """An input is shared from its allocation on."""

    def free(self, allocation: PageAllocation, tokens: TokenIds, computed: int) -> None:
        if (key := allocation.encoder_key) is None:
            return
        entry = self._entries[key]
        entry.users -= 1
        self.attended_tokens -= key.token_count
        if entry.users:
            return
        if self._caches and entry.is_written:
            self._idle[key] = None
            self._idle_pages += len(entry.pages)
        else:
            self._drop(key)

    def _pages_for(self, key: EncoderKey) -> int:
        return -(-key.token_count // self._page_tokens)

    def _take(self, count: int) -> list[int]:
        while len(self._free) < count:
            self._leave_idle(oldest := next(iter(self._idle)))
            self._drop(oldest)
        return [self._free.pop() for _ in range(count)]

    def _leave_idle(self, key: EncoderKey) -> None:
        del self._idle[key]
        self._idle_pages -= len(self._entries[key].pages)

    def _drop(self, key: EncoderKey) -> None:
        self._free += reversed(self._entries.pop(key).pages)
