"""Matrix products. This is where weights are fused, and split among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.ops import Matrix, Ops
from outrider_shard.layers.context import Loader
from outrider_shard.layers.norm import Normed
from outrider_shard.ranks import Ranks


class Split(NamedTuple):
    """A dimension, and this rank's part of it."""

    size: int
    part: range


@dataclass(frozen=True)
class Expanding:
    """From the hidden state to this rank's part of a wider one."""

    weight: Matrix
    bias: Tensor | None
    ops: Ops
    gated: bool = False

    def __call__(self, x: Normed) -> Tensor:
        return self.ops.project(*x, self.weight, self.bias, gated=self.gated)


@dataclass(frozen=True)
class Contracting:
    """From this rank's part of the inputs back onto the residual stream, summed over the ranks."""

    weight: Matrix
    bias: Tensor | None
    ops: Ops
    ranks: Ranks
    scale: float

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Changes `residual` in place."""
        if self.ranks.size == 1:
            return self.ops.project_onto(residual, x, self.weight, self.bias, self.scale)
        mine = self.ops.project(x, None, self.weight, self.bias, gated=False)
        # Not by `alpha`, which a CPU rounds in another way at the end of a tensor.
        return residual.add_(self.ranks.sum(mine if self.scale == 1 else mine.mul_(self.scale)))


def load_expanding(
    loader: Loader,
    names: Sequence[str],
    outputs: Sequence[Split],
    *,
    bias: bool,
    gated: bool = False,
) -> Expanding:
    """Several outputs, side by side."""
    if len(names) == 1:  # stored side by side already
        *starts, size = accumulate((output.size for output in outputs), initial=0)
        stored = [
            (names[0], Split(size, range(start + part.start, start + part.stop)))
            for start, (_, part) in zip(starts, outputs, strict=True)
        ]
    else:
        stored = list(zip(names, outputs, strict=True))
    hidden = _whole(loader.spec.hidden_size)
    weight = torch.cat([_read_matrix(loader, name, output, hidden) for name, output in stored])
    packed = loader.ops.pack(weight, gated=gated)
    if not bias:
        return Expanding(packed, None, loader.ops, gated)
    biases = [loader.read(f"{name}.bias", (size,), part) for name, (size, part) in stored]
    return Expanding(packed, torch.cat(biases), loader.ops, gated)


def load_contracting(loader: Loader, name: str, inputs: Split, *, bias: bool) -> Contracting:
    hidden = _whole(loader.spec.hidden_size)
    weight = loader.ops.pack(_read_matrix(loader, name, hidden, inputs))
    adds_bias = bias and loader.ranks.rank == 0
    offsets = loader.read(f"{name}.bias", (hidden.size,)) if adds_bias else None
    return Contracting(weight, offsets, loader.ops, loader.ranks, loader.spec.branch_scale)


def _whole(size: int) -> Split:
    return Split(size, range(size))


def _read_matrix(loader: Loader, name: str, outputs: Split, inputs: Split) -> Tensor:
    transposed = loader.spec.names.transposed
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    matrix = loader.read(f"{name}.weight", (rows.size, columns.size), rows.part, columns.part)
    return matrix.T.contiguous() if transposed else matrix
