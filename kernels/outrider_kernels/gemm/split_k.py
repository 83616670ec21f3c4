"""A sum that several programs share, each taking a part of its terms. The last to end adds them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_USUAL_TILES = 1 << 16
_counters: dict[torch.device, Tensor] = {}  # kernels leave them at zero, so all can use the same


def shared_sums(tiles: int, parts: int, tile_size: int, device: torch.device) -> dict[str, object]:
    """The arguments that a kernel hands on to `is_last_part` and `sum_parts`."""
    if parts == 1:
        return {"parts_ptr": None, "arrivals_ptr": None, "PARTS": 1}
    room = torch.empty(tiles * parts * tile_size, dtype=torch.float32, device=device)
    return {"parts_ptr": room, "arrivals_ptr": _arrivals(tiles, device), "PARTS": parts}


def _arrivals(tiles: int, device: torch.device) -> Tensor:
    if tiles <= len(_counters.get(device, ())):
        return _counters[device]
    zeros = torch.zeros(max(tiles, _USUAL_TILES), dtype=torch.int32, device=device)
    if not (zeros.is_cuda and torch.cuda.is_current_stream_capturing()):
        _counters.setdefault(device, zeros)
    return zeros


@triton.jit
def is_last_part(
    y: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Hands in this program's `y`."""
    tl.store(_tile_at(parts_ptr, tile * PARTS + part, y), y)
    tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
    return tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == PARTS - 1


@triton.jit
def sum_parts(
    y: tl.tensor,
    tile: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """In the parts' own order, so the result does not depend on which program does it."""
    tl.store(arrivals_ptr + tile, 0)
    total = tl.zeros_like(y)
    for part in tl.static_range(PARTS):
        total += tl.load(_tile_at(parts_ptr, tile * PARTS + part, y), cache_modifier=".cg")
    return total


@triton.jit
def _tile_at(parts_ptr: tl.tensor, index: tl.tensor, y: tl.tensor) -> tl.tensor:
    rows = index.to(tl.int64) * y.shape[0] + tl.arange(0, y.shape[0])[:, None]
    return parts_ptr + rows * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
