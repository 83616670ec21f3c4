"""Both ends of the pipe on which a component tells its launcher that it is alive."""

import os
import select
from contextlib import suppress
from enum import Enum

VARIABLE = "OUTRIDER_HEARTBEAT_FD"
BEAT_SECONDS = 0.25
_PATIENCE_WHILE_BUSY = 15


class Beat(bytes, Enum):
    BUSY = b"b"  # with loading or the like, in which a library may hold the GIL for long
    READY = b"r"
    PROGRESS = b"p"  # ready, and it has done its job at least once
    GIVING_UP = b"x"  # no restart would help


class Heartbeat:
    """Without a launcher, it does nothing."""

    def __init__(self) -> None:
        named = os.environ.pop(VARIABLE, None)
        self._fd = None if named is None else int(named)
        if self._fd is not None:
            os.set_inheritable(self._fd, False)
            os.set_blocking(self._fd, False)

    def send(self, beat: Beat) -> None:
        """Call it every `BEAT_SECONDS`, and at once when the beat changes."""
        if self._fd is not None:
            with suppress(OSError):  # the launcher is stopped, or gone
                os.write(self._fd, beat.value)


class Pulse:
    """The launcher's end."""

    def __init__(self) -> None:
        self._fd, self.child_fd = os.pipe()
        self.was_ready = False
        self.made_progress = False
        self.gave_up = False

    def listen(self, hang_seconds: float) -> float | None:
        """Until the process has ended (None), or has been silent for too long (the seconds)."""
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        # Beats are counted, not the clock: a paused machine has stopped the launcher too.
        missed, last = 0, Beat.BUSY.value
        try:
            while True:
                limit = hang_seconds * (_PATIENCE_WHILE_BUSY if last == Beat.BUSY.value else 1)
                if missed * BEAT_SECONDS >= limit:
                    return limit
                if not poll.poll(BEAT_SECONDS * 1000):
                    missed += 1
                    continue
                if not (beats := os.read(self._fd, 4096)):
                    return None
                missed, last = 0, beats[-1:]
                self.made_progress |= Beat.PROGRESS.value in beats
                self.gave_up |= Beat.GIVING_UP.value in beats
                self.was_ready |= self.made_progress or Beat.READY.value in beats
        finally:
            os.close(self._fd)
