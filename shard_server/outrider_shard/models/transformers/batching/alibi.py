"""ALiBi on attention kernels that know no bias, as two more dimensions of each head.

A key holds its position and a query its head's slope, so their product adds slope x position to
the score. The softmax ignores the query's own position, by which that differs from ALiBi.
"""

import torch
from torch import Tensor
from torch.nn import functional

EXTRA_DIMS = 16  # so that heads stay aligned
_BASE = 256  # a position is two digits, each of which is exact in bfloat16
MAX_POSITIONS = _BASE**2


class Alibi:
    """Widens the queries and keys of one layer by `EXTRA_DIMS`."""

    def __init__(self, slopes: Tensor, scale: float) -> None:
        self._factors = (slopes / scale)[:, None, None] * slopes.new_tensor([_BASE, 1])

    def widen(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [1, heads, tokens, dim]."""
        digits = torch.stack([positions // _BASE, positions % _BASE], 1)
        return _appended(query, self._factors), _appended(key, digits)


def _appended(heads: Tensor, pair: Tensor) -> Tensor:
    extra = functional.pad(pair.to(heads.dtype), (0, EXTRA_DIMS - 2))
    return torch.cat([heads, extra.expand(*heads.shape[:3], -1)], 3)
