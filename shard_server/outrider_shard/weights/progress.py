"""How far a download has come, for the log and for /health."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from outrider_runtime.status import Status

OnStatus = Callable[[Status], None]

_SECONDS_BETWEEN_LINES = 5

log = logging.getLogger(__name__)


class DownloadProgress:
    """Counts the bytes of files that several threads download."""

    def __init__(self, model_id: str, done_bytes: int, total_bytes: int, on_status: OnStatus):
        self._model_id, self._on_status = model_id, on_status
        self._status = Status("downloading", done_bytes, total_bytes)
        self._lock = threading.Lock()
        self._next_line_at = 0.0
        self.add(0)

    def add(self, count: int) -> None:
        with self._lock:
            _, done, total = self._status
            self._status = status = Status("downloading", min(done + count, total), total)
            self._on_status(status)
            if time.monotonic() >= self._next_line_at or done < total <= done + count:
                self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
                fields = {"model_id": self._model_id, **status.progress}
                log.info("%s", status.message, extra={"fields": fields})

    def bar_class(self) -> type[tqdm]:
        """For the Hub library's `tqdm_class`. It draws nothing."""
        add = self.add

        class _CountingBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                # Xet has a second bar for each file, with the bytes on the wire.
                self._counts = not str(options.get("name")).endswith(".transfer")
                super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                if self._counts:
                    add(int(n or 0))

        return _CountingBar
