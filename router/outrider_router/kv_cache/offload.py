"""KV cache offload: evicted pages are kept in host (CPU) memory, and loaded again on a hit.

A page is known by a hash of all the tokens up to its end, so this needs no tree.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import takewhile

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import TokenIds

FULL = 0  # the cache group that stands for all those of full attention


class HostCache:
    """The index of the offloaded pages. The shards copy, in the order of `take_transfers`."""

    def __init__(
        self, page_counts: Sequence[int], page_tokens: int, full_groups: Sequence[int]
    ) -> None:
        self.page_counts = page_counts
        self._page_tokens = page_tokens
        # What is decided for group `FULL` is done in each of the `full_groups`.
        self._copied_groups = [full_groups, *([group] for group in range(1, len(page_counts)))]
        self.clear()

    def clear(self) -> None:
        self.keys: dict[int, bytes] = {}  # of the full pages in the tree
        self.requested_pages = self.loaded_pages = 0
        # For each cache group, the pages by key, with the next one to be dropped first.
        self._pages = [OrderedDict[bytes, int]() for _ in self.page_counts]
        self._free = [list(reversed(range(count))) for count in self.page_counts]
        self._copies: list[tuple[int, bool, dict[int, int]]] = []

    @property
    def used_pages(self) -> int:
        return len(self._pages[FULL])

    @property
    def is_loading(self) -> bool:
        return self.loaded_pages < self.requested_pages

    def has(self, group: int, key: bytes) -> bool:
        return key in self._pages[group]

    def add_keys(self, pages: list[int], before: list[int], scope: bytes, tokens: TokenIds) -> None:
        """`pages` have joined the tree after the pages `before`. `tokens` cover both."""
        self.keys.update(zip(pages, self._keys_after(before, scope, tokens), strict=False))

    def forget(self, pages: list[int]) -> None:
        """These full pages have been freed on the device."""
        for page in pages:
            self.keys.pop(page, None)

    def match(self, before: list[int], scope: bytes, tokens: TokenIds) -> list[bytes]:
        """The keys of the pages here with which `tokens` go on after the tree's pages `before`."""
        keys = self._keys_after(before, scope, tokens)
        return list(takewhile(self._pages[FULL].__contains__, keys))

    def save(self, group: int, pages: Iterable[tuple[int, int]]) -> None:
        """Offload pages, each given after its full page. The first will be dropped first."""
        stored, free, copies = self._pages[group], self._free[group], {}
        for full_page, page in pages:
            if (key := self.keys.get(full_page)) is None:  # it is not in the tree yet
                continue
            if key in stored:
                stored.move_to_end(key)
            elif free or stored:
                stored[key] = free.pop() if free else stored.popitem(last=False)[1]
                copies[stored[key]] = page
        self._copy(group, copies, to_host=True)

    def load(self, group: int, keys: list[bytes], take: Callable[[int], list[int]]) -> list[int]:
        """Load into pages from `take`, which may offload others. These host copies go first."""
        stored = self._pages[group]
        host_pages = [stored.pop(key) for key in keys]
        pages = take(len(keys))
        for key, host_page in zip(keys, host_pages, strict=True):
            stored[key] = host_page
            stored.move_to_end(key, last=False)
        self._copy(group, dict(zip(host_pages, pages, strict=True)), to_host=False)
        self.requested_pages += len(pages) * len(self._copied_groups[group])
        return pages

    def take_transfers(self) -> list[pb.Transfer]:
        copies, self._copies = self._copies, []
        return [
            pb.Transfer(group=group, to_host=to_host, pages=pages.values(), host_pages=pages.keys())
            for first, to_host, pages in copies
            for group in self._copied_groups[first]
        ]

    def _copy(self, group: int, pages: dict[int, int], *, to_host: bool) -> None:
        """`pages` are by host page. Saves are joined, since each transfer costs a launch."""
        if to_host and self._copies and self._copies[-1][:2] == (group, True):
            self._copies[-1][2].update(pages)
        elif pages:
            self._copies.append((group, to_host, pages))

    def _keys_after(self, before: list[int], scope: bytes, tokens: TokenIds) -> Iterator[bytes]:
        key, size = self.keys[before[-1]] if before else blake2b(scope).digest(), self._page_tokens
        for end in range((len(before) + 1) * size, len(tokens) + 1, size):
            key = blake2b(key + tokens[end - size : end].tobytes(), digest_size=16).digest()
            yield key
