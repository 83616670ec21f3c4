"""What the kernels that verify drafts on a recurrent state are made with."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT_BYTES = 256


class VerifyShape(NamedTuple):
    """Each sequence has `queries` tokens, and the sequences' tokens are the first of a run."""

    page_tokens: int
    queries: int
    graph_rows: int | None = None  # the most sequences, if a graph is to capture the kernel


class VerifyWorkspace:
    """Memory for what a cache group's layers keep from verifying to committing.

    One pass commits before the next verifies, so all graphs share it.
    """

    def __init__(self, layers: int, dtype: torch.dtype, device: torch.device) -> None:
        self.layers, self.dtype, self.device = layers, dtype, device
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def take(self, *parts: tuple[int, torch.dtype]) -> list[Tensor]:
        """Flat tensors of these sizes. If it has to grow, earlier ones stay valid.

        Never call it while a graph is captured.
        """
        sizes = [count * dtype.itemsize for count, dtype in parts]
        *starts, end = accumulate((size + -size % _ALIGNMENT_BYTES for size in sizes), initial=0)
        if len(self._memory) < end:
            self._memory = self._memory.new_zeros(end)
        places = zip(starts, sizes, parts, strict=True)
        return [self._memory[at : at + size].view(dtype) for at, size, (_, dtype) in places]


class LayerTable:
    """Where each layer's cache lies, for a kernel that commits all layers in one launch."""

    def __init__(self, workspace: VerifyWorkspace) -> None:
        self.places = torch.zeros(workspace.layers, 2, dtype=torch.int64, device=workspace.device)
        self.alignment = 4  # of all caches and their slots, in floats
        self._indices: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def index_of(self, cache: Tensor) -> int:
        self.alignment = math.gcd(self.alignment, cache.data_ptr() // 4, cache.stride(0))
        index = self._indices.setdefault(cache.data_ptr(), len(self._indices))
        assert index < len(self.places), "the workspace is for fewer layers"
        return index
