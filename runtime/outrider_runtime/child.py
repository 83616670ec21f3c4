"""A component's process, as its launcher sees it."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import click

from outrider_runtime import heartbeat

_PR_SET_PDEATHSIG = 1
_DEFAULT_ENV = {"GRPC_VERBOSITY": "ERROR"}  # or a clean stop is logged like a failure
_SECONDS_FOR_LAST_WORDS = 1

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    name: str
    module: str
    arguments: list[str]
    env: dict[str, str]
    fds: Sequence[int] = ()


class Child:
    """It is killed if it hangs, and dies with the thread that started it, however that dies."""

    def __init__(
        self,
        launch: Launch,
        on_end: Callable[["Child"], None],
        *,
        hang_seconds: float,
        logs_json: bool,
        write_log: Callable[[bytes], object] | None = None,
    ) -> None:
        self._write_log = write_log or partial(click.echo, nl=False, err=True)
        self.name = launch.name
        self.pulse = heartbeat.Pulse()
        self._error: str | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", launch.module, *launch.arguments],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_DEFAULT_ENV | launch.env | {heartbeat.VARIABLE: str(self.pulse.child_fd)},
            pass_fds=[self.pulse.child_fd, *launch.fds],
            start_new_session=True,  # Ctrl-C is for the launcher, which stops them in order
            preexec_fn=_die_with_parent(),
        )
        os.close(self.pulse.child_fd)
        self._relay = _in_thread(self._pass_log_on, logs_json)
        self._listener = _in_thread(self._kill_if_silent, hang_seconds)
        _in_thread(self._report_end, on_end)

    @property
    def cause_of_death(self) -> str:
        code = self.process.wait()
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return self._error or f"{self.name} {how}"

    def tell(self, line: str) -> None:
        """Write all of its standard input."""
        assert self.process.stdin is not None
        with suppress(BrokenPipeError), self.process.stdin as stdin:
            stdin.write(f"{line}\n".encode())

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it started
        self.process.wait()

    def _pass_log_on(self, as_json: bool) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as lines:
            for line in lines:
                text = line.decode(errors="replace").rstrip()
                if text.startswith("Error: "):  # every rank says the same; one line is enough
                    self._error = text.removeprefix("Error: ")
                elif not as_json or text.startswith('{"timestamp"'):
                    with suppress(OSError):
                        self._write_log(line)
                elif text:  # from a library that writes for itself
                    log.warning("%s", text, extra={"fields": {"process": self.name}})

    def _kill_if_silent(self, hang_seconds: float) -> None:
        if (seconds := self.pulse.listen(hang_seconds)) is not None:
            self._error = f"{self.name} gave no sign of life for {seconds:g} s"
            self.kill()

    def _report_end(self, on_end: Callable[["Child"], None]) -> None:
        self.process.wait()
        for thread in (self._listener, self._relay):  # a process of its own may hold the pipes
            thread.join(_SECONDS_FOR_LAST_WORDS)
        on_end(self)


def _in_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _die_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
