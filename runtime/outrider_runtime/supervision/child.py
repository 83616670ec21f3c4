"""A child process, as its supervisor sees it. `supervised.py` is the child's end."""

import ctypes
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from outrider_runtime.config import OutriderConfig, to_json
from outrider_runtime.errors import StartupError
from outrider_runtime.supervision import heartbeat, standby
from outrider_runtime.supervision.heartbeat import Beat
from outrider_runtime.supervision.supervised import ERROR_PREFIX

_PR_SET_PDEATHSIG = 1
_DEFAULT_ENV = {"GRPC_VERBOSITY": "ERROR"}  # or a clean stop is logged like a failure
_SECONDS_TO_DRAIN_PIPES = 1

log = logging.getLogger(__name__)


class ProcessArgs(Protocol):
    """A dataclass with all that a process needs."""

    @property
    def config(self) -> OutriderConfig: ...


@dataclass(frozen=True)
class ProcessSpec:
    """What to start. `args` go to its standard input, where no other user can read the secrets."""

    name: str
    module: str
    args: ProcessArgs
    fds: Sequence[int] = ()
    env: Mapping[str, str] = field(default_factory=dict)  # these override the inherited variables
    default_env: Mapping[str, str] = field(default_factory=dict)  # and these yield to them
    is_standby: bool = False  # then it prepares, and waits to be sent `takeover_line`

    @property
    def takeover_line(self) -> str:
        return json.dumps([self.module, self.name])


@dataclass
class ChildState:
    """What is known of a process so far."""

    name: str
    beats: frozenset[Beat] = frozenset()  # the kinds that it has sent
    exit_code: int | None = None
    error: StartupError | None = None  # the one that it has reported, or its hang

    @property
    def was_ready(self) -> bool:
        return bool(self.beats & {Beat.READY, Beat.PROGRESS})

    @property
    def cause_of_death(self) -> StartupError:
        code = self.exit_code or 0
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return self.error or StartupError(f"{self.name} {how}")


class Child(Protocol):
    """A supervised process, on this host or on another."""

    state: ChildState

    def send(self, line: str) -> None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


def write_to_stderr(line: bytes) -> None:
    sys.stderr.buffer.write(line)
    sys.stderr.buffer.flush()


class LocalChild:
    """A subprocess. It is killed if it hangs, and dies with the thread that started it."""

    def __init__(
        self,
        spec: ProcessSpec,
        on_exit: Callable[[Child], None],
        write_log: Callable[[bytes], object] = write_to_stderr,
    ) -> None:
        self.state = ChildState(spec.name)
        self._write_log = write_log
        beats_fd, child_fd = os.pipe()
        env = {**_DEFAULT_ENV, **spec.default_env, **os.environ, **spec.env}
        shown = (spec.module, spec.name)  # the name is only for `ps`
        if spec.is_standby:
            shown = (standby.MODULE, standby.PLACEHOLDER)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", *shown],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env | {heartbeat.VARIABLE: str(child_fd)},
            pass_fds=[child_fd, *spec.fds],
            start_new_session=True,  # Ctrl-C is for the launcher, which stops them in order
            preexec_fn=_die_with_parent(),
        )
        os.close(child_fd)
        config = spec.args.config
        readers = (
            _in_thread(self._kill_if_silent, beats_fd, config.parallel.hang_timeout),
            _in_thread(self._relay_log, config.observability.json_output),
        )
        _in_thread(self._report_exit, readers, on_exit)
        if spec.is_standby:
            self.send(json.dumps(spec.module))
        self.send(to_json(spec.args))

    def send(self, line: str) -> None:
        """To its standard input."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        self._process.wait()

    def _relay_log(self, as_json: bool) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if text.startswith(ERROR_PREFIX):  # every rank says the same; one line is enough
                    with suppress(ValueError):  # a kill has cut it short
                        self.state.error = StartupError(*json.loads(text).values())
                elif not as_json or text.startswith('{"timestamp"'):
                    with suppress(OSError):
                        self._write_log(line)
                elif text:  # from a library that writes for itself
                    log.warning("%s", text, extra={"fields": {"process": self.state.name}})

    def _kill_if_silent(self, fd: int, hang_seconds: float) -> None:
        def note(beat: Beat) -> None:
            self.state.beats |= {beat}

        if (seconds := heartbeat.monitor(fd, hang_seconds, note)) is not None:
            cause = f"{self.state.name} gave no sign of life for {seconds:g} s"
            self.state.error = StartupError(cause)
            self.kill()

    def _report_exit(
        self, readers: Sequence[threading.Thread], on_exit: Callable[[Child], None]
    ) -> None:
        code = self._process.wait()
        for thread in readers:  # a process that it has started may hold the pipes
            thread.join(_SECONDS_TO_DRAIN_PIPES)
        self.state.exit_code = code
        on_exit(self)


def _in_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
