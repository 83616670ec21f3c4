"""The threads of a shard on a CPU. It is used before torch is imported."""

import os
from collections.abc import Iterator

from outrider_runtime.cores import usable_cores

# Long enough for the Python between two passes, since waking a thread is slow on a virtual host.
# OpenMP's default would spin for many milliseconds after a step, when the router needs a core.
_SPINS = 40_000


def limit_spinning() -> None:
    """OpenMP reads this once, as torch loads it."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def thread_count(world_size: int) -> int:
    """A rank's share of the cores."""
    cores = next(_requested_counts(), None) or usable_cores()
    return max(cores // world_size, 1)


def _requested_counts() -> Iterator[int]:
    for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):  # in torch's order
        value = os.environ.get(name, "").split(",")[0].strip()
        if value.isdecimal() and int(value):
            yield int(value)
