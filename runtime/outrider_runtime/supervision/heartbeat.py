"""Both ends of the pipe on which a process tells its supervisor that it is alive."""

import os
import select
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache

VARIABLE = "OUTRIDER_HEARTBEAT_FD"
BEAT_SECONDS = 0.25
_BUSY_TIMEOUT_FACTOR = 15


class Beat(bytes, Enum):
    """What a heartbeat says of its process."""

    BUSY = b"b"  # with loading or the like, in which a library may hold the GIL for long
    STANDING_BY = b"s"
    READY = b"r"
    PROGRESS = b"p"  # ready, and it has done its job at least once
    GIVING_UP = b"x"  # no restart would help


@cache
def _pipe() -> int | None:
    """The process's children inherit neither it nor its variable."""
    if (named := os.environ.pop(VARIABLE, None)) is None:
        return None
    os.set_inheritable(fd := int(named), False)
    os.set_blocking(fd, False)
    return fd


def is_supervised() -> bool:
    return _pipe() is not None


class Heartbeat:
    """The sending end. Without a supervisor, it does nothing."""

    def __init__(self) -> None:
        self._fd = _pipe()

    def send(self, beat: Beat) -> None:
        """Call it every `BEAT_SECONDS`, and at once when the beat changes."""
        if self._fd is not None:
            with suppress(OSError):  # the supervisor is stopped, or gone
                os.write(self._fd, beat.value)


def monitor(fd: int, hang_seconds: float, on_beat: Callable[[Beat], None]) -> float | None:
    """Reads beats until the process ends (None), or has been silent for too long (the seconds)."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    # Beats are counted, not the clock: a paused machine has stopped the supervisor too.
    missed, last = 0, Beat.BUSY
    with open(fd, "rb", buffering=0) as pipe:
        while True:
            limit = hang_seconds * (_BUSY_TIMEOUT_FACTOR if last is Beat.BUSY else 1)
            if missed * BEAT_SECONDS >= limit:
                return limit
            if not poll.poll(BEAT_SECONDS * 1000):
                missed += 1
            elif byte := pipe.read(1):
                missed, last = 0, Beat(byte)
                on_beat(last)
            else:
                return None
