"""The reference-counted pages of one sliding-window or state cache group."""

from collections.abc import Iterable, Mapping, Sequence

from outrider_router.kv_cache.eviction import EvictionQueue, Retention
from outrider_router.kv_cache.offload import HostCache


class PagePool:
    """The pages of a sliding-window or state group: free, in use, or cached.

    A page is cached under the full-attention page of the same tokens, so it needs no tree.

    One without references stays cached until it is evicted, or that page is freed.
    """

    def __init__(self, group: int, page_count: int, host: HostCache | None) -> None:
        self.group = group
        self._ids = list(range(page_count))
        self._host = host
        self.clear()

    def clear(self) -> None:
        self.cached: dict[int, int] = {}  # by full page
        self._cached_under: dict[int, int] = {}
        self._free = self._ids[::-1]
        self._ref_counts = [0] * (max(self._ids, default=0) + 1)
        self.evictable = EvictionQueue()

    @property
    def page_count(self) -> int:
        return len(self._ids)

    @property
    def available(self) -> int:
        return len(self._free) + len(self.evictable)

    @property
    def expendable(self) -> int:
        """Free, or cached with little prospect of a hit."""
        return len(self._free) + self.evictable.expendable

    @property
    def free_count(self) -> int:
        return len(self._free)

    def take(self) -> int:
        if not self._free:
            self.evict()
        return self.ref(self._free.pop())

    def ref(self, page: int) -> int:
        self._ref_counts[page] += 1
        if self._ref_counts[page] == 1:
            self.evictable.discard(page)
        return page

    def unref(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0 and page in self._cached_under:
                self.evictable.add(page)
            elif self._ref_counts[page] == 0:
                self._free.append(page)

    def count_evictable(self, full_pages: Iterable[int]) -> int:
        return sum(self.cached[full_page] in self.evictable for full_page in full_pages)

    def cache(self, page: int, full_page: int) -> bool:
        """False if another is cached there already, or this one elsewhere."""
        if is_new := full_page not in self.cached and page not in self._cached_under:
            self.cached[full_page], self._cached_under[page] = page, full_page
        return is_new

    def rekey(self, full_pages: list[int], replacements: list[int]) -> None:
        """Move what is cached under `full_pages` to other full pages with the same tokens."""
        for old, new in zip(full_pages, replacements, strict=True):
            if old in self.cached and new not in self.cached:
                page = self.cached[new] = self.cached.pop(old)
                self._cached_under[page] = new
            elif old in self.cached:  # the copy that stays is kept for the better reason
                labels = (self.evictable.label(self.cached[page]) for page in (old, new))
                self.evictable.relabel(self.cached[new], max(labels, key=lambda x: x.retention))

    def move_full_pages(self, targets: Mapping[int, int]) -> None:
        """These full pages have moved to free ones."""
        self.rekey(list(targets), list(targets.values()))

    def grow(self, pages: Sequence[int]) -> None:
        self._ids += pages
        self._free[:0] = reversed(pages)
        self._ref_counts += [0] * (max(pages, default=0) + 1 - len(self._ref_counts))

    def shrink(self, page_count: int) -> dict[int, int]:
        """Gives up the pages that it got last, evicting as it must. Returns where any have gone."""
        lost = set(self._ids[page_count:])
        del self._ids[page_count:]
        self.evict(len(lost) - len(self._free))
        sources = lost.difference(self._free)
        self._free = [page for page in self._free if page not in lost]
        targets = {source: self._free.pop() for source in sources}
        for source, target in targets.items():
            self._ref_counts[target], self._ref_counts[source] = self._ref_counts[source], 0
            if (full_page := self._cached_under.pop(source, None)) is not None:
                self.cached[full_page], self._cached_under[target] = target, full_page
        self.evictable.move_pages(targets)
        return targets

    def forget(self, full_pages: Iterable[int]) -> None:
        for full_page in full_pages:
            if (page := self.cached.pop(full_page, None)) is not None:
                del self._cached_under[page]
                if page in self.evictable:
                    self._free.append(page)
                self.evictable.forget(page)

    def offload(self, full_pages: list[int]) -> None:
        """Copy what is cached under them to host memory, if there is any."""
        if self._host:
            cached, label = self.cached, self.evictable.label
            pages = ((p, cached[p]) for p in full_pages if p in cached)
            kept = (pair for pair in pages if label(pair[1]).retention >= Retention.LATEST)
            self._host.save(self.group, kept)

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

    def evict(self, count: int = 1) -> None:
        """Up to so many cached pages."""
        pages = self.evictable.pop(count)
        full_pages = [self._cached_under.pop(page) for page in pages]
        self.offload(full_pages)
        for page, full_page in zip(pages, full_pages, strict=True):
            del self.cached[full_page]
            self.evictable.forget(page)
        self._free += pages
