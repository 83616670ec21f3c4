"""Fair scheduling: shares admission, rows, pages and steps among client requests.

To the scheduler each choice is a `Request`, and those of one client request have the same `group`.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from outrider_router.scheduler.admission_order import AdmissionOrder
from outrider_router.scheduler.request import Request

# A group may always have this share of the running choices, up to so many. Choices that run
# together share their prompt's pages, so a batch of many small groups is best left as it is.
_PROTECTED_SHARE, _MAX_PROTECTED = 1 / 16, 16
_ROWS_PER_PRIORITY = 1 << 16  # more than a batch has


@dataclass(slots=True, eq=False)
class _Group:
    waiting: OrderedDict[Request, int] = field(default_factory=OrderedDict)  # with cached tokens
    running: dict[Request, None] = field(default_factory=dict)  # in order of admission
    listed: tuple[AdmissionOrder, Request] | None = None  # its next choice, and where that waits
    rank: float | None = None  # in the queue, when it arrived
    decoded_rows: int = 0  # in steps that had no room for all


class FairQueue:
    """The waiting choices, of which each group offers only its next.

    Groups with nothing running come first, in the usual order, and go to the back after each turn.
    Then comes the group with the fewest running. A lower `priority` goes before both.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._idle = AdmissionOrder()  # the next choices of groups with none running
        self._active = AdmissionOrder()  # and of the others
        self._multi_choice: dict[_Group, None] = {}  # with several running
        self._waiting_count = self._running_count = 0
        self._turn: _Group | None = None  # its forks follow the choice that began its turn
        self._turn_left = 0

    def __len__(self) -> int:
        return self._waiting_count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._groups[head.group].waiting for head in self.heads())

    def heads(self) -> Iterator[Request]:
        """Each group's next choice."""
        return chain(self._idle, self._active)

    @property
    def first(self) -> Request | None:
        idle, active = self._idle.first, self._active.first
        if active is None or (idle is not None and idle.is_resumed):
            return idle
        if (fork := self._next_fork()) and (idle is None or fork.priority <= idle.priority):
            return fork
        if idle is None:
            return active
        rank = self._groups[active.group].rank or 0
        return active if active.priority < idle.priority and rank < self._idle.rank(idle) else idle

    @property
    def group_count(self) -> int:
        """Waiting or running."""
        return len(self._groups)

    @property
    def idle_groups(self) -> int:
        """How many wait with nothing running."""
        return len(self._idle)

    @property
    def has_multi_choice_groups(self) -> bool:
        """If not, each running choice is a client request of its choices."""
        return bool(self._multi_choice)

    def add(self, request: Request, cached_tokens: int = 0) -> None:
        group = self._join(request, cached_tokens)
        if group.listed is None:
            self._list(group)

    def prepend(self, request: Request) -> None:
        """Before the other choices of its group, and before all if none of those runs."""
        group = self._join(request, 0)
        group.waiting.move_to_end(request, last=False)
        self._list(group, at_front=True)

    def remove(self, request: Request) -> None:
        group = self._groups[request.group]
        del group.waiting[request]
        self._waiting_count -= 1
        if group.listed and group.listed[1] is request:
            self._update(request.group, group)

    def note_started(self, request: Request) -> None:
        """Call it after `remove`, when the request is admitted."""
        group = self._group_of(request)
        if group.running:
            self._multi_choice[group] = None
            self._turn_left -= 1
        else:
            self._turn, self._turn_left = group, self._protected - 1
        group.running[request] = None
        self._running_count += 1
        self._list(group)

    def note_stopped(self, request: Request) -> None:
        group = self._groups[request.group]
        del group.running[request]
        self._running_count -= 1
        if len(group.running) == 1:
            del self._multi_choice[group]
        self._update(request.group, group)

    def running_beside(self, request: Request) -> int:
        """How many of its group's choices run."""
        return len(self._groups[request.group].running)

    def has_siblings(self, request: Request) -> bool:
        group = self._groups[request.group]
        return len(group.running) + len(group.waiting) > 1

    def uncached_tokens(self, request: Request) -> int:
        """The tokens that a waiting choice had to compute when it arrived."""
        return len(request.tokens) - self._groups[request.group].waiting[request]

    def victim(self, waiting: Request | None = None, *, by_tokens: bool = False) -> Request | None:
        """The choice to preempt: the newest of the largest group that is over its share.

        For the sake of a `waiting` one, that group must keep as many as the other then has.
        """
        kept = max(self._protected, self.running_beside(waiting) + 1 if waiting else 0)
        over = [group.running for group in self._multi_choice if len(group.running) > kept]
        if waiting:
            over = [choices for choices in over if next(iter(choices)).priority >= waiting.priority]
        largest = max(over, key=_token_count if by_tokens else len, default=None)
        return next(reversed(largest)) if largest else None

    def split_step(self, ready: Iterable[Request], rows: int) -> tuple[list[Request], int]:
        """Those to decode in a step that has time for `rows`, and the most that one group gets.

        Every group gets at least one row, and the choices of a group that gets too few take turns.
        """
        by_group: dict[Hashable, list[Request]] = {}
        for request in ready:
            by_group.setdefault(request.group, []).append(request)
        share = _fair_share(sorted(map(len, by_group.values())), rows)
        chosen: list[Request] = []
        for key, choices in by_group.items():
            if len(choices) > share:
                group = self._groups[key]
                start = group.decoded_rows % len(choices)
                choices = (choices[start:] + choices[:start])[:share]
                group.decoded_rows = start + share
            chosen += choices
        return chosen, share

    @property
    def _protected(self) -> int:
        return min(max(int(self._running_count * _PROTECTED_SHARE), 1), _MAX_PROTECTED)

    def _next_fork(self) -> Request | None:
        if self._turn and self._turn_left > 0 and self._turn.running and self._turn.listed:
            _, head = self._turn.listed
            return head if head.is_fork and not head.is_resumed else None
        return None

    def _group_of(self, request: Request) -> _Group:
        if (group := self._groups.get(request.group)) is None:
            group = self._groups[request.group] = _Group()
        return group

    def _join(self, request: Request, cached_tokens: int) -> _Group:
        group = self._group_of(request)
        group.waiting[request] = cached_tokens
        self._waiting_count += 1
        return group

    def _update(self, key: Hashable, group: _Group) -> None:
        self._list(group)
        if not (group.waiting or group.running):
            del self._groups[key]

    def _list(self, group: _Group, *, at_front: bool = False) -> None:
        """Queue the group's next choice where it belongs now."""
        if group.listed:
            group.listed[0].remove(group.listed[1])
            group.listed = None
        if not group.waiting:
            return
        head, cached_tokens = next(iter(group.waiting.items()))
        group.listed = (self._active if group.running else self._idle, head)
        if group.running:
            self._active.insert(head, head.priority * _ROWS_PER_PRIORITY + len(group.running))
        elif at_front or head.is_resumed:
            self._idle.prepend(head)
        elif group.rank is None:
            self._idle.add(head, cached_tokens / len(head.tokens))
            group.rank = self._idle.rank(head)
        else:
            self._idle.add_again(head, group.rank)


def _token_count(requests: Iterable[Request]) -> int:
    return sum(len(request.tokens) for request in requests)


def _fair_share(wanted: list[int], total: int) -> int:
    """The max-min fair cap, at least 1, under which the rising `wanted` fit in the `total`."""
    share = total
    for index, count in enumerate(wanted):
        share = total // (len(wanted) - index)
        if count > share:
            break
        total -= count
    return max(share, 1)
