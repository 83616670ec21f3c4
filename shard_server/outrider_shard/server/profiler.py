"""Traces of a running shard, by torch's profiler."""

import os
import threading
import time
import warnings
from concurrent.futures import Executor
from pathlib import Path
from tempfile import TemporaryFile

import torch

warnings.filterwarnings("ignore", ".*Profiler clears events")  # we record a single cycle


class ProfileError(Exception):
    """A profile cannot be recorded now."""


class Profiler:
    """Records one torch profiler trace at a time, for POST /profile."""

    def __init__(self, folder: Path | None, rank: int, launch_thread: Executor) -> None:
        self._folder = folder
        self._rank = rank
        self._launch_thread = launch_thread
        self._recording = threading.Lock()

    def record(self, seconds: float) -> Path:
        """Steps go on meanwhile, but pause while the trace is collected."""
        if self._folder is None:
            raise ProfileError("profiling is off; start the server with --profile-dir")
        if not self._recording.acquire(blocking=False):
            raise ProfileError("another profile is being recorded")
        try:
            path = self._new_path(self._folder)
            profile = torch.profiler.profile()
            # It sees the host's work only in the thread that starts it.
            self._launch_thread.submit(profile.start).result()
            time.sleep(seconds)
            self._launch_thread.submit(profile.stop).result()
            profile.export_chrome_trace(str(path))
            return path
        finally:
            self._recording.release()

    def _new_path(self, folder: Path) -> Path:
        name = f"shard-{self._rank}-{time.time_ns() // 10**6}-{os.getpid()}.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
        except OSError as error:  # torch would only log it
            raise ProfileError(f"cannot write to --profile-dir: {error}") from error
        return folder.absolute() / name
