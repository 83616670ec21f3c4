"""Memory in huge pages, for weights: every step reads them all, far more than the TLB covers."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_REGION_BYTES = 256 << 20
_CACHE_LINE_BYTES = 64


class HugePages:
    """A bump allocator. Tensors are adjacent, so prefetching past one's end fetches the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._free):
            self._free = _map(max(size, _REGION_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE_BYTES :]
        return taken.view(dtype).view(shape)


def _map(size: int) -> Tensor:
    region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # Linux built without transparent huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
