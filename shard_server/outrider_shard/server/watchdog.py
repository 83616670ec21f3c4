"""Sends the shard's heartbeat, and ends the process if a step hangs."""

import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from outrider_runtime.supervision.heartbeat import BEAT_SECONDS, Beat, Heartbeat

log = logging.getLogger(__name__)


@dataclass(eq=False)
class StepTimer:
    """Times the step that one stream is waiting for."""

    limit_seconds: float
    begun_at: float | None = None  # of the step that is awaited
    _seen: float | None = None
    _beats: int = 0

    def is_overdue(self) -> bool:
        """Call it at each beat. Beats are counted, since a paused machine is no hung step."""
        self._beats = self._beats + 1 if self.begun_at == self._seen else 0
        self._seen = self.begun_at
        return self._seen is not None and self._beats * BEAT_SECONDS >= self.limit_seconds


class Watchdog:
    """A thread that sends the heartbeat and enforces --step-timeout."""

    def __init__(self) -> None:
        self._heartbeat = Heartbeat()
        self._beat = Beat.BUSY
        self._busy_sections: list[None] = []
        self._timers: list[StepTimer] = []
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def note_ready(self) -> None:
        if self._beat is Beat.BUSY:
            self._advance(Beat.READY)

    def note_progress(self) -> None:
        if self._beat is not Beat.PROGRESS:
            self._advance(Beat.PROGRESS)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Suspends the timeouts, for work that may hold up the steps, or the whole interpreter."""
        self._busy_sections.append(None)
        self._heartbeat.send(Beat.BUSY)
        try:
            yield
        finally:
            self._busy_sections.pop()

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """A standby that freezes while it waits does not get the long timeout of a busy process."""
        self._advance(Beat.STANDING_BY)
        yield
        self._advance(Beat.BUSY)

    @contextmanager
    def watching(self, timer: StepTimer) -> Iterator[None]:
        self._timers.append(timer)
        try:
            yield
        finally:
            self._timers.remove(timer)

    def _advance(self, beat: Beat) -> None:
        self._beat = beat
        self._heartbeat.send(beat)

    def _watch(self) -> None:
        while True:
            self._heartbeat.send(Beat.BUSY if self._busy_sections else self._beat)
            for timer in () if self._busy_sections else list(self._timers):
                if timer.is_overdue():
                    _exit_hung(timer.limit_seconds)
            time.sleep(BEAT_SECONDS)


def _exit_hung(seconds: float) -> None:
    frames = sys._current_frames()
    launching = [frames[t.ident] for t in threading.enumerate() if "launch" in t.name and t.ident]
    stack = "".join(line for frame in launching for line in traceback.format_stack(frame))
    log.error("a step has hung for %g s (--step-timeout); the launch thread:\n%s", seconds, stack)
    os._exit(1)
