"""Matrix products. This is where weights are fused, and split among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.context import Loader
from outrider_shard.ranks import Ranks


class Split(NamedTuple):
    """A dimension, and this rank's part of it."""

    size: int
    part: range


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    summed_over: Ranks | None = None
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        y = scaled(functional.linear(x, self.weight, self.bias), self.scale)
        return y if self.summed_over is None else self.summed_over.sum(y)


def scaled(x: Tensor, scale: float) -> Tensor:
    """In place, and free for the many models whose scale is 1."""
    return x if scale == 1 else x.mul_(scale)


def load_expanding(
    loader: Loader, names: Sequence[str], outputs: Sequence[Split], *, bias: bool
) -> Linear:
    """From the hidden state to this rank's part of several outputs, side by side."""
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
    if not bias:
        return Linear(weight, None)
    biases = [loader.read(f"{name}.bias", (size,), part) for name, (size, part) in stored]
    return Linear(weight, torch.cat(biases))


def load_contracting(loader: Loader, name: str, inputs: Split, *, bias: bool) -> Linear:
    """From this rank's part of the inputs back to the hidden state, summed over the ranks."""
    hidden = _whole(loader.spec.hidden_size)
    weight = _read_matrix(loader, name, hidden, inputs)
    adds_bias = bias and loader.ranks.rank == 0
    offsets = loader.read(f"{name}.bias", (hidden.size,)) if adds_bias else None
    return Linear(weight, offsets, loader.ranks, loader.spec.branch_scale)


def _whole(size: int) -> Split:
    return Split(size, range(size))


def _read_matrix(loader: Loader, name: str, outputs: Split, inputs: Split) -> Tensor:
    transposed = loader.spec.names.transposed
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    matrix = loader.read(f"{name}.weight", (rows.size, columns.size), rows.part, columns.part)
    return matrix.T.contiguous() if transposed else matrix
