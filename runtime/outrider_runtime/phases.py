"""Logs where the time of a start goes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    if seconds := round(time.perf_counter() - start, 1):
        log.info("%s took %.1f s", name, seconds)
