"""GPU utilization during a run, from NVML."""

import statistics
import threading
import time
from types import TracebackType
from typing import Self

import pynvml

_POLL_SECONDS = 0.05
# A reading covers the driver's last sampling period, so the first ones reach back before the run.
_PERIOD_SECONDS = 0.4
_MIN_READINGS = 10  # fewer would all come from one or two periods


class UtilizationMeter:
    """`share` is the busiest GPU's, or None without a GPU or if the run is too short to tell."""

    def __init__(self) -> None:
        self.share: float | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._poll)
        try:
            pynvml.nvmlInit()
            indices = range(pynvml.nvmlDeviceGetCount())
            self._gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in indices]
        except pynvml.NVMLError:
            self._gpus = []

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._done.set()
        self._thread.join()

    def _poll(self) -> None:
        readings = []
        start = time.perf_counter()
        while self._gpus and not self._done.wait(_POLL_SECONDS):
            if time.perf_counter() - start > _PERIOD_SECONDS:
                try:
                    readings.append(
                        [pynvml.nvmlDeviceGetUtilizationRates(g).gpu for g in self._gpus]
                    )
                except pynvml.NVMLError:  # as under MIG
                    return
        if len(readings) >= _MIN_READINGS:
            self.share = max(map(statistics.fmean, zip(*readings, strict=True))) / 100
