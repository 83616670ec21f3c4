"""Matrix products. This is where weights are fused, split among ranks, quantized and adapted."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider_kernels.lora import LoRASlots
from outrider_kernels.ops import Ops, PackedWeight, RMSNormWeights
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.norm import Normed, load_rms_norm
from outrider_shard.layers.splits import Piece, Split
from outrider_shard.quantization.unpacked import alone, join


@dataclass(frozen=True)
class ColumnParallelLinear:
    """From the hidden state to this rank's part of a wider one."""

    weight: PackedWeight
    bias: Tensor | None
    ops: Ops
    gated: bool = False

    def __call__(self, x: Normed, slots: Tensor | None = None) -> Tensor:
        return self.ops.linear(*x, self.weight, self.bias, gated=self.gated)


@dataclass(frozen=True)
class UnfusedColumnParallelLinear:
    """The same in several steps: for pieces that are quantized differently, or for adapters."""

    products: Sequence[ColumnParallelLinear]
    adapters: LoRASlots | None
    ops: Ops
    gated: bool

    def __call__(self, x: Normed, slots: Tensor | None) -> Tensor:
        parts = [product(x) for product in self.products]
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if self.adapters and slots is not None:
            self.adapters.add(y, *x, slots)
        if not self.gated:
            return y
        gates, values = y.chunk(2, 1)
        return self.ops.act_and_mul(gates, values, "silu")


@dataclass(frozen=True)
class RowParallelLinear:
    """From this rank's part of the inputs back onto the residual stream, summed over the ranks."""

    weight: PackedWeight
    bias: Tensor | None
    adapters: LoRASlots | None
    ops: Ops
    ranks: ParallelState
    scale: float
    norm: RMSNormWeights | None

    def __call__(self, x: Tensor, residual: Tensor, slots: Tensor | None) -> Tensor:
        """Changes `residual` in place."""
        if self.ranks.tp_size == 1 and self.norm is None:
            self.ops.linear_add(residual, x, self.weight, self.bias, self.scale)
            return self._adapted(residual, x, slots, self.scale)
        mine = self.ops.linear(x, None, self.weight, self.bias, gated=False)
        mine = self._adapted(mine, x, slots, 1.0)
        if self.norm is not None:
            return self.ops.rms_norm_add(residual, self.ranks.all_reduce(mine), self.norm)
        # Not by `alpha`, which a CPU rounds in another way at the end of a tensor.
        return residual.add_(
            self.ranks.all_reduce(mine if self.scale == 1 else mine.mul_(self.scale))
        )

    def _adapted(self, y: Tensor, x: Tensor, slots: Tensor | None, scale: float) -> Tensor:
        if self.adapters and slots is not None:
            self.adapters.add(y, x, None, slots, scale)
        return y


def load_column_parallel(
    loader: Loader,
    names: Sequence[str],
    outputs: Sequence[Split],
    *,
    bias: bool,
    gated: bool = False,
) -> ColumnParallelLinear | UnfusedColumnParallelLinear:
    """Several outputs, side by side. Those with the same name are stored so already."""
    named = list(zip([*names] * (len(outputs) // len(names)), outputs, strict=True))
    pieces, ops = [], loader.ops
    for place, (name, (_, part, order)) in enumerate(named):
        sizes = [output.size * (other == name) for other, output in named]
        start = sum(sizes[:place])
        rows = Split(sum(sizes), range(start + part.start, start + part.stop), order)
        pieces.append(Piece(name, rows, Split.whole(loader.spec.hidden_size)))

    def biases(own: Sequence[Piece]) -> Tensor | None:
        return torch.cat([_read_bias(loader, piece) for piece in own]) if bias else None

    matrices, adapters = [loader.read_matrix(piece) for piece in pieces], loader.adapters(pieces)
    if (joined := join(matrices)) is None:
        pairs = zip(matrices, pieces, strict=True)
        products = [
            ColumnParallelLinear(ops.pack(alone(one)), biases([piece]), ops) for one, piece in pairs
        ]
    elif adapters is None:
        return ColumnParallelLinear(ops.pack(joined, gated=gated), biases(pieces), ops, gated)
    else:
        products = [ColumnParallelLinear(ops.pack(joined), biases(pieces), ops)]
    return UnfusedColumnParallelLinear(products, adapters, ops, gated)


def load_row_parallel(
    loader: Loader, name: str, inputs: Split, *, bias: bool, norm: str | None = None
) -> RowParallelLinear:
    piece = Piece(name, Split.whole(loader.spec.hidden_size), inputs)
    return RowParallelLinear(
        loader.ops.pack(alone(loader.read_matrix(piece))),
        _read_bias(loader, piece) if bias and loader.ranks.tp_rank == 0 else None,
        loader.adapters([piece]),
        loader.ops,
        loader.ranks,
        loader.spec.branch_scale,
        None if norm is None else load_rms_norm(loader, norm),
    )


def _read_bias(loader: Loader, piece: Piece) -> Tensor:
    rows = piece.outputs
    return loader.read(f"{piece.name}.bias", (rows.size,), rows.part)[rows.within_part]
