"""Keeps the router and the shards running, and stops them in order."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from outrider_runtime.child import Child, Launch
from outrider_runtime.errors import StartupError

Launches = Callable[[int], list[Launch]]  # a group's, given how often it has been restarted

_SECONDS_TO_EXIT = 5
_LONGEST_DELAY_SECONDS = 5

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Group:
    """Processes that are restarted together."""

    name: str
    children: list[Child] = field(default_factory=list)  # that run
    input_line: str | None = None
    restarts: int = 0
    fruitless_restarts: int = 0


class Supervisor:
    """`run` does all the work, in the main thread. Other threads only `post` to it."""

    def __init__(
        self,
        router: Group,
        replicas: Sequence[Group],
        spawn: Callable[[Launch, Callable[[Child], None]], Child],
        *,
        max_restarts: int,
        drain_seconds: int,
        on_stopping: Callable[[], None],
        replan: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`replan` gets the cause of a replica's failed first start. If it has changed what the
        replicas launch, it returns True, and they all start afresh.
        """
        self._replan = replan
        self._launches: dict[Group, Launches] = {}
        self._router = router
        self._replicas = list(replicas)
        self._spawn = spawn
        self._max_restarts = max_restarts
        self._drain_seconds = drain_seconds
        self._on_stopping = on_stopping
        self._work: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._deadline: float | None = None  # set once it is stopping
        self._failure: BaseException | None = None
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                signal.signal(number, lambda *_: self.post(self._signalled))

    def post(self, work: Callable[..., None], *arguments: object) -> None:
        self._work.put(partial(work, *arguments))

    def run(self) -> None:
        """Until a signal, or a failure that no restart mends."""
        try:
            while self._deadline is None:
                self._work.get()()
            with suppress(Empty):
                while self._children and (left := self._deadline - time.monotonic()) > 0:
                    self._work.get(timeout=left)()
        finally:
            for child in self._children:
                child.kill()
        if self._failure is not None:
            raise self._failure

    def start(self, group: Group, launches: Launches) -> None:
        self._launches[group] = launches
        if self._deadline is None:
            on_end = partial(self.post, self._ended, group, launches)
            for launch in launches(group.restarts):
                group.children.append(self._spawn(launch, on_end))
            if group.input_line is not None:
                self.tell(group, group.input_line)

    def tell(self, group: Group, line: str) -> None:
        """The standard input of its processes, and of those to come."""
        group.input_line = line
        for child in group.children:
            child.tell(line)

    def fail(self, error: BaseException) -> None:
        """Open requests get their errors, and then `run` raises this one."""
        self._failure = self._failure or error
        self._stop_within(_SECONDS_TO_EXIT)

    @property
    def _children(self) -> list[Child]:
        return [child for group in (self._router, *self._replicas) for child in group.children]

    def _signalled(self) -> None:
        is_second = self._deadline is not None
        self._stop_within(0 if is_second else self._drain_seconds + _SECONDS_TO_EXIT)

    def _stop_within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if self._deadline is None:
            self._on_stopping()
            # A shard ends only after its router's stream has, so requests can drain.
            for child in self._children:
                child.process.terminate()
        self._deadline = min(self._deadline or deadline, deadline)

    def _ended(self, group: Group, launches: Launches, child: Child) -> None:
        if child not in group.children:
            return None  # it went with another of its group
        code = child.process.returncode
        if group is self._router and (code == 0 or self._deadline is not None):
            self._stop_within(_SECONDS_TO_EXIT)  # it was told to stop, perhaps not by us
        if self._deadline is None:
            return self._restart(group, launches, child.cause_of_death)
        group.children.remove(child)
        if code not in (0, -signal.SIGTERM):
            self.fail(StartupError(child.cause_of_death))
        return None

    def _give_up(self, group: Group, cause: str) -> None:
        if group is self._router or len(self._replicas) == 1:
            return self.fail(StartupError(cause))
        log.error("%s; the other replicas go on without it", cause)
        return self._replicas.remove(group)

    def _start_replicas_afresh(self) -> None:
        for group in self._replicas:
            while group.children:
                group.children.pop().kill()
        for group in self._replicas:
            self.start(group, self._launches[group])

    def _restart(self, group: Group, launches: Launches, cause: str) -> None:
        children, group.children = group.children, []
        for child in children:
            child.kill()  # the other ranks may be waiting for this one in a collective
        never_ready = not group.restarts and not all(child.pulse.was_ready for child in children)
        if never_ready and group is not self._router and self._replan(cause):
            return self._start_replicas_afresh()
        if never_ready or any(child.pulse.gave_up for child in children):
            return self.fail(StartupError(cause))  # the same would happen again
        if any(child.pulse.made_progress for child in children):
            group.fruitless_restarts = 0
        if (count := group.fruitless_restarts) >= self._max_restarts:
            after = f", after {count} restarts without progress" if count else ""
            return self._give_up(group, f"{cause}{after}")
        log.warning("%s; restarting %s", cause, group.name)
        group.restarts += 1
        group.fruitless_restarts += 1
        delay = min(count / 2, _LONGEST_DELAY_SECONDS)
        timer = threading.Timer(delay, self.post, (self.start, group, launches))
        timer.daemon = True
        return timer.start()
