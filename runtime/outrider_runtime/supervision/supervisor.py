"""Starts child processes, restarts those that die, and stops them in order.

The launcher uses it for the router and the shards, the router for its API workers, and the Ray
driver for a replica's ranks.
"""

import logging
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue

from outrider_runtime.errors import StartupError
from outrider_runtime.supervision.child import Child, LocalChild, ProcessSpec
from outrider_runtime.supervision.heartbeat import Beat

_SECONDS_TO_EXIT = 5
_MAX_DELAY_SECONDS = 5
_STANDBY_POLL_SECONDS = 0.25
_STANDBY_DELAY_SECONDS = 2  # for the requests that have waited for the group to get going

log = logging.getLogger(__name__)


@dataclass(eq=False)
class RestartGroup:
    """Processes that are killed and restarted together, such as a replica's ranks."""

    name: str
    specs: Callable[[int], list[ProcessSpec]]  # given how often it has been restarted
    is_router: bool = False  # the others are of no use without it
    keeps_standbys: bool = False  # then its module must heed `standby.is_standby`
    children: list[Child] = field(default_factory=list)  # that run
    standbys: dict[Child, ProcessSpec] = field(default_factory=dict)  # for all of them, or none
    input_line: str | None = None
    restarts: int = 0
    restarts_without_progress: int = 0


class Supervisor:
    """One thread calls `start` and `run`, and does all the work. Others only `post` to it."""

    def __init__(
        self,
        drain_seconds: int,
        *,
        max_restarts: int = 0,
        spawn: Callable[[ProcessSpec, Callable[[Child], None]], Child] = LocalChild,
        on_stopping: Callable[[], None] = lambda: None,
        replan: Callable[[StartupError], bool] = lambda _: False,
    ) -> None:
        """`replan` gets the cause of a replica's failed first start. If it has changed the
        replicas' specs, it returns True, and they all start afresh.
        """
        self._drain_seconds = drain_seconds
        self._max_restarts = max_restarts
        self._spawn = spawn
        self._on_stopping = on_stopping
        self._replan = replan
        self._groups: list[RestartGroup] = []
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._deadline: float | None = None  # set once it is stopping
        self._failure: BaseException | None = None

    def stop_on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                signal.signal(number, lambda *_: self.post(self.stop))

    def post(self, call: Callable[..., None], *arguments: object) -> None:
        self._calls.put(partial(call, *arguments))

    def run(self) -> None:
        """Until it has stopped, or until a failure that no restart fixes, which it raises."""
        try:
            while self._deadline is None:
                self._calls.get()()
            with suppress(Empty):
                while self._children and (left := self._deadline - time.monotonic()) > 0:
                    self._calls.get(timeout=left)()
        finally:
            self._dismiss_standbys(*self._groups)
            for child in self._children:
                child.kill()
        if self._failure is not None:
            raise self._failure

    def start(self, group: RestartGroup) -> None:
        if group not in self._groups:
            self._groups.append(group)
        if self._deadline is None:
            for child, spec in group.standbys.items():
                child.state.name = spec.name
                child.send(spec.takeover_line)
                group.children.append(child)
            for spec in () if group.standbys else group.specs(group.restarts):
                group.children.append(self._spawn_in(group, spec))
            group.standbys = {}
            if group.keeps_standbys:
                self._start_standbys_once_ready(group, group.children[0])
            if group.input_line is not None:
                self.send(group, group.input_line)

    def send(self, group: RestartGroup, line: str) -> None:
        """To the standard input of its processes, and of those that replace them."""
        group.input_line = line
        for child in group.children:
            child.send(line)

    def stop(self) -> None:
        """Lets the processes drain. A second call kills them."""
        is_second = self._deadline is not None
        self.stop_within(0 if is_second else self._drain_seconds + _SECONDS_TO_EXIT)

    def stop_within(self, seconds: float) -> None:
        """Terminates the processes, and kills those that are left after `seconds`."""
        deadline = time.monotonic() + seconds
        if self._deadline is None:
            self._on_stopping()
            # A shard ends only after its router's stream has, so requests can drain.
            for child in self._children:
                child.terminate()
            self._dismiss_standbys(*self._groups)
        self._deadline = min(self._deadline or deadline, deadline)

    def fail(self, error: BaseException) -> None:
        """Open requests get their errors, and then `run` raises this one."""
        self._failure = self._failure or error
        self.stop_within(_SECONDS_TO_EXIT)

    @property
    def _children(self) -> list[Child]:
        return [child for group in self._groups for child in group.children]

    @property
    def _replicas(self) -> list[RestartGroup]:
        return [group for group in self._groups if not group.is_router]

    def _spawn_in(self, group: RestartGroup, spec: ProcessSpec) -> Child:
        return self._spawn(spec, partial(self.post, self._on_exit, group))

    def _post_after(self, seconds: float, call: Callable[..., None], *arguments: object) -> None:
        timer = threading.Timer(seconds, self.post, (call, *arguments))
        timer.daemon = True
        timer.start()

    def _start_standbys_once_ready(self, group: RestartGroup, member: Child) -> None:
        """No sooner, or they would take cores from its start. Void once `member` is replaced."""
        if member not in group.children:
            return
        if all(child.state.was_ready for child in group.children):
            self._post_after(_STANDBY_DELAY_SECONDS, self._start_standbys, group, member)
        else:
            self._post_after(_STANDBY_POLL_SECONDS, self._start_standbys_once_ready, group, member)

    def _start_standbys(self, group: RestartGroup, member: Child) -> None:
        if member not in group.children or self._deadline is not None:
            return
        try:
            for spec in group.specs(group.restarts + 1):
                waiting = replace(spec, name=f"the standby of {spec.name}", is_standby=True)
                group.standbys[self._spawn_in(group, waiting)] = spec
        except OSError as error:  # such as a lack of memory, which must not end what runs
            self._go_without_standbys(group, error)

    def _go_without_standbys(self, group: RestartGroup, cause: Exception) -> None:
        log.warning("no standby for %s, so the next restart is slower: %s", group.name, cause)
        self._dismiss_standbys(group)

    def _dismiss_standbys(self, *groups: RestartGroup) -> None:
        for group in groups:
            _kill_all(list(group.standbys))
            group.standbys = {}

    def _on_exit(self, group: RestartGroup, child: Child) -> None:
        if child in group.standbys:
            return self._go_without_standbys(group, child.state.cause_of_death)
        if child not in group.children:
            return None  # it went with another of its group
        code = child.state.exit_code
        if group.is_router and (code == 0 or self._deadline is not None):
            self.stop_within(_SECONDS_TO_EXIT)  # it was told to stop, perhaps not by us
        if self._deadline is None:
            return self._restart(group, child.state.cause_of_death)
        group.children.remove(child)
        child.kill()  # whatever it has started
        if code not in (0, -signal.SIGTERM):
            self.fail(child.state.cause_of_death)
        return None

    def _give_up(self, group: RestartGroup, cause: str) -> None:
        if group.is_router or len(self._replicas) == 1:
            return self.fail(StartupError(cause))
        log.error("%s; the other replicas go on without it", cause)
        self._dismiss_standbys(group)
        return self._groups.remove(group)

    def _start_replicas_afresh(self) -> None:
        self._dismiss_standbys(*self._replicas)
        for group in self._replicas:
            while group.children:
                group.children.pop().kill()
        for group in self._replicas:
            self.start(group)

    def _restart(self, group: RestartGroup, cause: StartupError) -> None:
        children, group.children = group.children, []
        _kill_all(children)  # the other ranks may be waiting for this one in a collective
        beats = {beat for child in children for beat in child.state.beats}
        never_ready = not group.restarts and not all(child.state.was_ready for child in children)
        if never_ready and not group.is_router and self._replan(cause):
            return self._start_replicas_afresh()
        if never_ready or Beat.GIVING_UP in beats:
            return self.fail(cause)  # the same would happen again
        if Beat.PROGRESS in beats:
            group.restarts_without_progress = 0
        if (count := group.restarts_without_progress) >= self._max_restarts:
            after = f", after {count} restarts without progress" if count else ""
            return self._give_up(group, f"{cause}{after}")
        log.warning("%s; restarting %s", cause, group.name)
        group.restarts += 1
        group.restarts_without_progress += 1
        return self._post_after(min(count / 2, _MAX_DELAY_SECONDS), self.start, group)


def _kill_all(children: list[Child]) -> None:
    """All at once: each kill waits until the process has given back its memory."""
    with ThreadPoolExecutor(len(children) or 1) as threads:
        list(threads.map(lambda child: child.kill(), children))
