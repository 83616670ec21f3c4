"""A heartbeat among a replica's ranks, for when they have no common launcher."""

import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

_BEAT_SECONDS = 0.5
_LONGEST_SILENCE = timedelta(minutes=5)  # a library may hold a loading rank's GIL for long

log = logging.getLogger(__name__)


class PeerMonitor:
    """Ends the process when another rank has gone, since all must restart to meet again.

    Until `start`, it stands for a rank that has no others.
    """

    def __init__(self) -> None:
        self.is_stopping = False  # then the others may leave first
        self.is_busy: Callable[[], bool] = lambda: False  # this rank
        self.any_was_busy = False  # at the last beat

    def start(self) -> None:
        """Every rank calls it, at the same point."""
        group = dist.new_group(backend="gloo", timeout=_LONGEST_SILENCE)
        threading.Thread(target=self._beat, args=[group], name="ranks", daemon=True).start()

    def _beat(self, group: dist.ProcessGroup) -> None:
        try:
            while True:
                time.sleep(_BEAT_SECONDS)
                dist.all_reduce(busy_ranks := torch.tensor([int(self.is_busy())]), group=group)
                self.any_was_busy = bool(busy_ranks)
        except RuntimeError as error:
            self.any_was_busy = False
            if not self.is_stopping:
                log.error("another rank has gone: %s", str(error).partition("\n")[0])
                os._exit(1)
