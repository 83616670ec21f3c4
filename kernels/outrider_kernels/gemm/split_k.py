"""Split-K: several programs each sum a slice of K, and the last to finish adds the partials."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_DEFAULT_TILES = 1 << 16
_counters: dict[torch.device, Tensor] = {}  # kernels reset them to zero, so all can share them


def split_k_args(
    tiles: int, split_k: int, tile_size: int, device: torch.device
) -> dict[str, object]:
    """The arguments that a kernel hands on to `is_last_split` and `reduce_splits`."""
    if split_k == 1:
        return {"partials_ptr": None, "arrivals_ptr": None, "SPLIT_K": 1}
    partials = torch.empty(tiles * split_k * tile_size, dtype=torch.float32, device=device)
    return {"partials_ptr": partials, "arrivals_ptr": _arrivals(tiles, device), "SPLIT_K": split_k}


def _arrivals(tiles: int, device: torch.device) -> Tensor:
    if tiles <= len(_counters.get(device, ())):
        return _counters[device]
    zeros = torch.zeros(max(tiles, _DEFAULT_TILES), dtype=torch.int32, device=device)
    if not (zeros.is_cuda and torch.cuda.is_current_stream_capturing()):
        _counters.setdefault(device, zeros)
    return zeros


@triton.jit
def is_last_split(
    y: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """Publish this program's partial `y`, and tell whether all the others have."""
    tl.store(_tile_at(partials_ptr, tile * SPLIT_K + split, y), y)
    tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
    return tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == SPLIT_K - 1


@triton.jit
def reduce_splits(
    y: tl.tensor,
    tile: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """Add the partials in split order, so that the result is deterministic."""
    tl.store(arrivals_ptr + tile, 0)
    total = tl.zeros_like(y)
    for split in tl.static_range(SPLIT_K):
        total += tl.load(_tile_at(partials_ptr, tile * SPLIT_K + split, y), cache_modifier=".cg")
    return total


@triton.jit
def _tile_at(partials_ptr: tl.tensor, index: tl.tensor, y: tl.tensor) -> tl.tensor:
    rows = index.to(tl.int64) * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    return partials_ptr + rows * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
