"""The order in which a pool's cached pages are evicted: by what they are kept for, then by age."""

from collections import OrderedDict
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

# These kinds go first, but only down to one page in so many. Else a full cache would keep none.
SPECULATIVE_ONE_IN = 8
_OUTPUT_ONE_IN = 4


class Retention(IntEnum):
    """Why a page is cached. Those before `LATEST` are evicted first, and are not offloaded."""

    SUPERSEDED = 0  # its conversation has gone on
    SPECULATIVE = 1  # some prompt might diverge here
    OUTPUT = 2  # a running request's output might end soon after it
    LATEST = 3  # a conversation's next turn resumes here
    SHARED = 4  # several conversations start here


class Label(NamedTuple):
    """What is known of a cached page."""

    retention: Retention = Retention.LATEST
    turn: object = None  # the same for the states from which one request's next turn may resume


_UNLABELLED = Label()


class EvictionQueue:
    """The cached pages that no request holds. A page keeps its label while it is held."""

    def __init__(self) -> None:
        self.now = 0  # the time with which pages are stamped as they are added
        self._labels: dict[int, Label] = {}
        # A queue has times by key, least recently used first. A page keeps its key when it moves.
        self._keys: dict[int, int] = {}  # by page, where the two differ
        self._pages: dict[int, int] = {}  # by key, likewise
        queues = [OrderedDict[int, int]() for _ in range(4)]
        self._superseded, self._speculative, self._output, self._kept = queues
        self._queues = (*queues, self._kept)  # by retention

    def __len__(self) -> int:
        return len(self._superseded) + len(self._speculative) + len(self._output) + len(self._kept)

    def __contains__(self, page: int) -> bool:
        return self._keys.get(page, page) in self._queue_of(page)

    @property
    def expendable(self) -> int:
        return len(self._superseded) + len(self._speculative)

    @property
    def oldest_use(self) -> int:
        """When the next to be evicted was last in use. A superseded page is older than any."""
        return -1 if self._superseded else next(iter(self._next_queue().values()))

    def pop(self, count: int) -> list[int]:
        """Up to so many, in the order of eviction. They keep their labels."""
        keys = [self._next_queue().popitem(last=False)[0] for _ in range(min(count, len(self)))]
        return list(map(self._pages.get, keys, keys))

    def add(self, page: int) -> None:
        self._queue_of(page)[self._keys.get(page, page)] = self.now

    def discard(self, page: int) -> bool:
        """Returns whether it was in the queue."""
        return self._queue_of(page).pop(self._keys.get(page, page), None) is not None

    def forget(self, page: int) -> None:
        """It is cached no more."""
        self.discard(page)
        self._labels.pop(page, None)

    def label(self, page: int) -> Label:
        return self._labels.get(page, _UNLABELLED)

    def relabel(self, page: int, label: Label) -> None:
        """This also counts as a use."""
        is_queued = self.discard(page)
        self._labels[page] = label
        if is_queued:
            self.add(page)

    def pages_of(self, turn: object) -> list[int]:
        return [page for page, label in self._labels.items() if label.turn is turn]

    def move_pages(self, targets: Mapping[int, int]) -> None:
        """To pages that are not cached. They keep their labels and their order."""
        keys = self._keys
        for source, target in targets.items():
            if source in self._labels:
                self._labels[target] = self._labels.pop(source)
            keys[source], keys[target] = keys.get(target, target), keys.get(source, source)
            self._pages[keys[source]], self._pages[keys[target]] = source, target

    def _next_queue(self) -> OrderedDict[int, int]:
        if self._superseded:
            return self._superseded
        count = len(self._speculative) + len(self._output) + len(self._kept)
        if len(self._speculative) > count // SPECULATIVE_ONE_IN:
            return self._speculative
        return self._output if len(self._output) > count // _OUTPUT_ONE_IN else self._kept

    def _queue_of(self, page: int) -> OrderedDict[int, int]:
        return self._queues[self._labels.get(page, _UNLABELLED).retention]
