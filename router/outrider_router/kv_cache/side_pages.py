"""The pages of the second cache group: who holds them, and which are kept for later requests."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class SidePages:
    """A page is saved under the full page whose tokens it goes with, so it needs no tree.

    One that nobody holds stays saved until it is the oldest, or its full page is freed.
    """

    def __init__(self, count: int, before_eviction: Callable[[list[int]], None]) -> None:
        """`before_eviction` is given the full pages."""
        self._before_eviction = before_eviction
        self.saved: dict[int, int] = {}  # by full page
        self._saved_under: dict[int, int] = {}
        self._free = list(reversed(range(count)))
        self._holds = [0] * count
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if not self._free:
            self._before_eviction(oldest := [self._saved_under[next(iter(self._idle))]])
            self.forget(oldest)
        return self.hold(self._free.pop())

    def hold(self, page: int) -> int:
        self._holds[page] += 1
        self._idle.pop(page, None)
        return page

    def let_go(self, page: int) -> None:
        self._holds[page] -= 1
        if self._holds[page] == 0 and page in self._saved_under:
            self._idle[page] = None
        elif self._holds[page] == 0:
            self._free.append(page)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def save(self, page: int, full_page: int) -> None:
        if full_page not in self.saved and page not in self._saved_under:
            self.saved[full_page], self._saved_under[page] = page, full_page

    def move(self, full_page: int, twin: int) -> None:
        """To a full page with the same tokens."""
        if full_page in self.saved and twin not in self.saved:
            page = self.saved[twin] = self.saved.pop(full_page)
            self._saved_under[page] = twin

    def forget(self, full_pages: Iterable[int]) -> None:
        for full_page in full_pages:
            if (page := self.saved.pop(full_page, None)) is not None:
                del self._saved_under[page]
                if page in self._idle:
                    del self._idle[page]
                    self._free.append(page)
