"""A mixture of experts. Each rank has a slice of every expert, so all have the same work."""

from collections.abc import Iterator

import torch
from torch import Tensor

from outrider_kernels.ops import TopKRouting
from outrider_kernels.quantized import QuantizedWeight
from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.splits import Piece, Split
from outrider_shard.quantization.rounding import rounded
from outrider_shard.quantization.unpacked import Readable, alone, cut, join


class Experts:
    def __init__(self, loader: Loader) -> None:
        spec, names = loader.spec.experts, loader.spec.names
        assert spec is not None
        # transformers 5 can also save all the experts in two tensors, under its own names.
        is_stacked = loader.has("mlp.experts.gate_up_proj")
        loader = loader.within("mlp" if is_stacked else names.experts)
        total, hidden = spec.total, Split.whole(loader.spec.hidden_size)
        own = Split(spec.width, loader.ranks.tp_range(spec.width))

        def stacked(name: str, expert: int, *shape: int) -> Readable:
            matrix = loader.read(f"experts.{name}", (total, *shape), range(expert, expert + 1))[0]
            return rounded(matrix, how) if (how := loader.matrices.rounding) else matrix

        def up(expert: int) -> list[Readable]:
            if is_stacked:
                both = stacked("gate_up_proj", expert, 2 * own.size, hidden.size)
                starts = (own.part.start, own.size + own.part.start)
                return [cut(both, slice(start, start + own.taken)) for start in starts]
            parts = (f"experts.{expert}.{part}" for part in names.expert_parts[:2])
            return [loader.read_matrix(Piece(part, own, hidden)) for part in parts]

        def down(expert: int) -> list[Readable]:
            if is_stacked:
                whole = stacked("down_proj", expert, hidden.size, own.size)
                return [cut(whole, slice(None), slice(own.part.start, own.part.stop))]
            name = f"experts.{expert}.{names.expert_parts[2]}"
            return [loader.read_matrix(Piece(name, hidden, own))]

        ops = self._ops = loader.ops
        self._ranks = loader.ranks
        self._routing = TopKRouting(spec.chosen, spec.renormalizes)
        router = loader.read_matrix(Piece("gate", Split.whole(total), hidden), may_round=False)
        self._router = ops.pack(alone(router))
        self._up = ops.pack_experts(_alike(map(up, range(total)), loader), total, gated=True)
        self._down = ops.pack_experts(_alike(map(down, range(total)), loader), total)

    def __call__(self, normed: Normed, residual: Tensor, slots: Tensor | None) -> Tensor:
        x, norm = normed
        assert norm is not None
        scores = self._ops.logits(x, norm, self._router)
        onto = residual if self._ranks.tp_size == 1 else torch.zeros_like(residual)
        self._ops.fused_moe(onto, x, norm, scores, self._routing, self._up, self._down)
        return onto if onto is residual else residual.add_(self._ranks.all_reduce(onto))


def _alike(experts: Iterator[list[Readable]], loader: Loader) -> Iterator[Tensor | QuantizedWeight]:
    """One kernel takes them all."""
    layouts = set()
    for parts in experts:
        matrix = join(parts)
        tensors = matrix.tensors if isinstance(matrix, QuantizedWeight) else {}
        layouts.add(tuple((name, one.dtype, one.shape) for name, one in tensors.items()))
        if matrix is None or len(layouts) > 1:
            reason = f"{loader.prefix}experts are not all quantized alike"
            if loader.ranks.tp_size > 1:
                raise TooManyShardsError(f"{reason}, as with act-order on several shards", 1)
            raise StartupError(reason)
        yield matrix
