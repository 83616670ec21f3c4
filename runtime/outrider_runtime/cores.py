"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """By the affinity mask and the cgroup's quota."""
    return min([_allowed_cores(), *_quotas()])


def _allowed_cores() -> int:
    """A core's hyperthreads count as one: they share the units that the kernels fill."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    # The main thread's mask: with OMP_PROC_BIND, OpenMP has pinned this one to a single core.
    return len(set(map(_core_of, os.sched_getaffinity(os.getpid()))))


def _core_of(cpu: int) -> str:
    with suppress(OSError):
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)


def _quotas() -> Iterator[int]:
    """In cores, of our cgroup and those above it. In a container, the root is its own."""
    lines = []
    with suppress(OSError):
        lines = _PROCESS_CGROUPS.read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        path = PurePosixPath(name.lstrip("/"))
        if not controllers:  # version 2
            root, files = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (path, *path.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((root / group / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)
