"""How much memory the weights and the KV pool may take."""

import logging
import math
import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from outrider_runtime.errors import StartupError

_GIB = 1 << 30
MORE_SHARDS = "raise --num-shard if the family is native"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

log = logging.getLogger(__name__)


def gpu_spare_bytes(fraction: float, largest_step: Callable[[], None], graph_share: float) -> int:
    """What is left of `fraction` of the GPU, after room for the largest step and for graphs.

    Graphs get 1 GiB, and `graph_share` of what that step takes.
    """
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
    log.info(
        "GPU memory: %.1f GiB of %.1f are free after loading, and the largest step takes %.1f",
        *(size / _GIB for size in (allowed, total, step_bytes)),
    )
    return allowed - int(step_bytes * (1 + graph_share)) - _GIB


def gpu_free_bytes() -> int:
    """With what torch has cached outside of graphs, which it would give up."""
    pools = (one for one in torch.cuda.memory_snapshot() if not any(one["segment_pool_id"]))
    cached = sum(one["total_size"] for one in pools if not one["active_size"])
    return int(torch.cuda.mem_get_info()[0] + cached)


def host_spare_bytes(world_size: int) -> int:
    """This rank's share of half the free memory."""
    return _host_free_bytes(world_size) // 2 // world_size


def check_host_cache_fits(gib: float, local_ranks: int) -> None:
    """Other ranks on this host may have taken their part already."""
    free = _host_free_bytes(local_ranks) / _GIB
    if gib and (gib > free or gib * local_ranks > psutil.virtual_memory().total / _GIB):
        raise StartupError(
            f"--host-cache-gib {gib:g} for each of {local_ranks} shard(s) on this host is more "
            f"than the {free:.1f} GiB that are free"
        )


def check_weights_fit(
    count: int, dtype: torch.dtype, device: torch.device, shards: int, *, bits: int | None = None
) -> None:
    """On a CPU, trying would end with the process killed and nothing said."""
    needed, on_gpu = count * (bits or 8 * dtype.itemsize) // 8, device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] * shards if on_gpu else _host_free_bytes(shards)
    # Other ranks on this host may have loaded their part already.
    if needed > (free if on_gpu else free + needed * (shards - 1) // shards):
        fixes = [MORE_SHARDS if on_gpu else "give it more memory"]
        fixes += ["use --dtype bfloat16"] * (dtype == torch.float32 and not bits)
        fixes += ["try --quantize"] * (not bits)
        raise StartupError(
            f"the weights need at least {needed / _GIB:.1f} GiB, and {free / _GIB:.1f} GiB are "
            f"free on {device.type}; {', '.join(fixes)}, or choose a smaller model"
        )


def untouched_zeros(count: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.zeros`, but on a CPU it takes memory only where it is written."""
    if device.type != "cpu":
        return torch.zeros(count, dtype=dtype, device=device)
    region = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(region, dtype=dtype)


def host_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, purpose: str
) -> Tensor:
    """Pinned for a GPU. torch's own pinned memory would be rounded up to a power of two."""
    needed = math.prod(shape) * dtype.itemsize
    if needed > (free := _host_free_bytes(1)):
        raise StartupError(
            f"{purpose} needs {needed / _GIB:.1f} GiB of host memory on this shard, and "
            f"{free / _GIB:.1f} GiB are free"
        )
    memory = torch.empty(shape, dtype=dtype)
    if device.type == "cuda" and needed:
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), needed, 0)):
            raise StartupError(f"{purpose}: this much host memory cannot be pinned")
        # The storage is held until then.
        weakref.finalize(memory, _unpin, memory.untyped_storage(), device).atexit = False
    return memory


def _unpin(storage: torch.UntypedStorage, device: torch.device) -> None:
    with torch.cuda.device(device):  # the garbage collector may run in any thread
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


def _host_free_bytes(world_size: int) -> int:
    """Within the container's limit."""
    free = int(psutil.virtual_memory().available)
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            held = psutil.Process().memory_info().rss * world_size
            free = min(free, int(Path(path).read_text()) - held)
    return free
