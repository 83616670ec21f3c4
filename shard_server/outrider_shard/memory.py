"""How much memory the KV pool may take."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_GIB = 1 << 30
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def gpu_spare_bytes(fraction: float, largest_step: Callable[[], None]) -> int:
    """What is left of `fraction` of the GPU, after room for the largest step and for graphs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    largest_step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    step_bytes = torch.cuda.max_memory_reserved() - held
    free, total = torch.cuda.mem_get_info()
    outside_torch = _GIB // 2  # the CUDA context
    allowed = min(free, int(total * fraction) - held - outside_torch)
    return allowed - step_bytes - _GIB


def host_spare_bytes(world_size: int) -> int:
    """This rank's share of half the free memory, within the container's limit."""
    free = int(psutil.virtual_memory().available)
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            held = psutil.Process().memory_info().rss * world_size
            free = min(free, int(Path(path).read_text()) - held)
    return free // 2 // world_size
