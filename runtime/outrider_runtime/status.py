"""What a server that is not ready waits for. /health shows it to anyone, so it holds no names."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

Phase = Literal["downloading", "loading", "warming_up", "restarting", "draining"]

_MESSAGES: dict[Phase, str] = {
    "downloading": "downloading the model",
    "loading": "loading the model",
    "warming_up": "warming up",
    "restarting": "the shards are restarting",
    "draining": "the server is shutting down",
}


class Status(NamedTuple):
    """A phase of the server's life, and how far a download has come, if that is known."""

    phase: Phase
    downloaded_bytes: int = 0
    total_bytes: int = 0

    @property
    def message(self) -> str:
        done, total = self.downloaded_bytes, self.total_bytes
        if not total:
            return _MESSAGES[self.phase]
        amounts = f"{done / 2**20:,.0f} of {total / 2**20:,.0f} MiB ({100 * done // total}%)"
        return f"{_MESSAGES[self.phase]}: {amounts}"

    @property
    def progress(self) -> dict[str, int]:
        counts = {"downloaded_bytes": self.downloaded_bytes, "total_bytes": self.total_bytes}
        return counts if self.total_bytes else {}


class StartupStatus:
    """The status until the server is first ready. Processes that have the same `file` share it."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._local = Status("loading")

    def get(self) -> Status:
        if self._file is not None:
            with suppress(OSError):  # nothing has been set yet
                return Status(*json.loads(self._file.read_bytes()))
        return self._local

    def set(self, status: Status) -> None:
        self._local = status
        if self._file is not None:
            with suppress(OSError):  # a full disk is no reason to stop
                temporary = self._file.with_suffix(f".{os.getpid()}")
                temporary.write_text(json.dumps(status))
                temporary.replace(self._file)
