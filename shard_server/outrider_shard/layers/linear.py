"""Matrix products. This is where weights are fused, and split among ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.ops import Matrix, Ops, RmsNorm
from outrider_shard.layers.context import Loader
from outrider_shard.layers.norm import Normed, load_rms_norm
from outrider_shard.ranks import Ranks


class Split(NamedTuple):
    """A dimension, and this rank's part of it."""

    size: int
    part: range
    order: list[int] | None = None  # in which the part is taken, perhaps not all of it

    @classmethod
    def of_heads(
        cls, count: int, own: range, dim: int, order: Sequence[int] | None = None
    ) -> "Split":
        """`order` is for each head."""
        whole = cls(count * dim, range(own.start * dim, own.stop * dim))
        if order is None or list(order) == list(range(dim)):
            return whole
        return whole._replace(order=[head * dim + at for head in range(len(own)) for at in order])

    def ordered(self, part: Tensor) -> Tensor:
        return part if self.order is None else part[self.order]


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
    norm: RmsNorm | None

    def __call__(self, x: Tensor, residual: Tensor) -> Tensor:
        """Changes `residual` in place."""
        if self.ranks.size == 1 and self.norm is None:
            return self.ops.project_onto(residual, x, self.weight, self.bias, self.scale)
        mine = self.ops.project(x, None, self.weight, self.bias, gated=False)
        if self.norm is not None:
            return self.ops.add_normed(residual, self.ranks.sum(mine), self.norm)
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
    """Several outputs, side by side. Those with the same name are stored so already."""
    named = list(zip([*names] * (len(outputs) // len(names)), outputs, strict=True))
    stored = []
    for place, (name, (_, part, order)) in enumerate(named):
        sizes = [output.size * (other == name) for other, output in named]
        start = sum(sizes[:place])
        stored.append(
            (name, Split(sum(sizes), range(start + part.start, start + part.stop), order))
        )
    hidden = _whole(loader.spec.hidden_size)
    matrices = [own.ordered(_read_matrix(loader, name, own, hidden)) for name, own in stored]
    packed = loader.ops.pack(torch.cat(matrices), gated=gated)
    if not bias:
        return Expanding(packed, None, loader.ops, gated)
    biases = [
        own.ordered(loader.read(f"{name}.bias", (own.size,), own.part)) for name, own in stored
    ]
    return Expanding(packed, torch.cat(biases), loader.ops, gated)


def load_contracting(
    loader: Loader, name: str, inputs: Split, *, bias: bool, norm: str | None = None
) -> Contracting:
    hidden = _whole(loader.spec.hidden_size)
    weight = loader.ops.pack(_read_matrix(loader, name, hidden, inputs))
    adds_bias = bias and loader.ranks.rank == 0
    offsets = loader.read(f"{name}.bias", (hidden.size,)) if adds_bias else None
    after = None if norm is None else load_rms_norm(loader, norm)
    return Contracting(weight, offsets, loader.ops, loader.ranks, loader.spec.branch_scale, after)


def _whole(size: int) -> Split:
    return Split(size, range(size))


def _read_matrix(loader: Loader, name: str, outputs: Split, inputs: Split) -> Tensor:
    transposed = loader.spec.names.transposed
    rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
    matrix = loader.read(f"{name}.weight", (rows.size, columns.size), rows.part, columns.part)
    return matrix.T.contiguous() if transposed else matrix
