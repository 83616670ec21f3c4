"""The reference-counted pages of one sliding-window or state cache group."""

from collections import OrderedDict
from collections.abc import Iterable

from outrider_router.kv_cache.offload import HostCache


class PagePool:
    """The pages of a sliding-window or state group: free, in use, or cached.

    A page is cached under the full-attention page of the same tokens, so it needs no tree.

    One without references stays cached until it is the least recently used, or that page is freed.
    """

    def __init__(self, group: int, page_count: int, host: HostCache | None) -> None:
        self.group = group
        self.page_count = page_count
        self._host = host

    def clear(self) -> None:
        self.cached: dict[int, int] = {}  # by full page
        self._cached_under: dict[int, int] = {}
        self._free = list(reversed(range(self.page_count)))
        self._ref_counts = [0] * self.page_count
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def take(self) -> int:
        if not self._free:
            self.offload(oldest := [self._cached_under[next(iter(self._evictable))]])
            self.forget(oldest)
        return self.ref(self._free.pop())

    def ref(self, page: int) -> int:
        self._ref_counts[page] += 1
        self._evictable.pop(page, None)
        return page

    def unref(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0 and page in self._cached_under:
                self._evictable[page] = None
            elif self._ref_counts[page] == 0:
                self._free.append(page)

    def count_evictable(self, full_pages: Iterable[int]) -> int:
        return sum(self.cached[full_page] in self._evictable for full_page in full_pages)

    def cache(self, page: int, full_page: int) -> None:
        if full_page not in self.cached and page not in self._cached_under:
            self.cached[full_page], self._cached_under[page] = page, full_page

    def rekey(self, full_pages: list[int], replacements: list[int]) -> None:
        """Move what is cached under `full_pages` to other full pages with the same tokens."""
        for old, new in zip(full_pages, replacements, strict=True):
            if old in self.cached and new not in self.cached:
                page = self.cached[new] = self.cached.pop(old)
                self._cached_under[page] = new

    def forget(self, full_pages: Iterable[int]) -> None:
        for full_page in full_pages:
            if (page := self.cached.pop(full_page, None)) is not None:
                del self._cached_under[page]
                if page in self._evictable:
                    del self._evictable[page]
                    self._free.append(page)

    def offload(self, full_pages: list[int]) -> None:
        """Copy what is cached under them to host memory, if there is any."""
        if self._host:
            cached = self.cached
            self._host.save(self.group, ((p, cached[p]) for p in full_pages if p in cached))

    def find(self, full_pages: list[int], host_keys: list[bytes] | None) -> list[bool]:
        """Whether each has a cached page. `host_keys` are as in `filter_hits`."""
        if (host := self._host) is None or host_keys is None:
            return [page in self.cached for page in full_pages]
        found = [p in self.cached or host.has(self.group, host.keys[p]) for p in full_pages]
        return found + [host.has(self.group, key) for key in host_keys]

    def load(self, full_pages: list[int], host: HostCache) -> None:
        """Bring back those of their pages that are only in host memory, if there is room."""
        held = [self.ref(self.cached[page]) for page in full_pages if page in self.cached]
        missing = [page for page in full_pages if page not in self.cached]
        if len(missing) < self.available:
            keys = [host.keys[page] for page in missing]
            loaded = host.load(self.group, keys, lambda count: [self.take() for _ in range(count)])
            for page, full_page in zip(loaded, missing, strict=True):
                self.cache(page, full_page)
            held += loaded
        self.unref(held)
