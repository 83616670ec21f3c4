"""Reads this rank's part of a MoE layer's router and experts, in the layouts of checkpoints."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.module import BuildContext
from outrider_shard.quantization.experts import Stack, can_append, is_stacked, read_experts
from outrider_shard.quantization.unpacked import LoadedMatrix, fuse_matrices, to_kernel_layout
from outrider_shard.weights.expert_batches import SeparateExperts, StackedExperts
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split

_ROUTER_ROW_STEP = 16  # cuBLAS is slow on results that are not aligned


class MoELayout(NamedTuple):
    """How a family's checkpoints name and arrange a MoE layer's tensors, within the layer.

    The experts may be separate, as `experts.N.<projection>`, or stacked, as `experts.gate_up_proj`
    and `experts.down_proj`. The tensors that are there decide which.
    """

    router: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    transposed: bool = False  # a stack is [experts, inputs, outputs]
    interleaved: bool = False  # in a stack, the outputs of gate and up alternate
    expert_scales: str | None = None  # a factor for each expert's output, if there are any


class ExpertReader:
    """One layer's matrices. `width` is this rank's part of an expert.

    `with_shared` puts the shared expert after the routed ones, and any gate after the router's
    rows. That needs a shared expert of their width, and `shared_is_alike`.
    """

    def __init__(
        self,
        build: BuildContext,
        weights: Weights,
        count: int,
        hidden_size: int,
        width: Split,
        layout: MoELayout,
        *,
        gates_shared: bool,
    ) -> None:
        self._build, self._weights, self._method = build, weights, build.quant_method
        self._count, self._hidden, self._width = count, Split.whole(hidden_size), width
        self._layout, self._gates_shared = layout, gates_shared
        # transformers 5 can also save separate experts as stacks, and then always under "mlp".
        prefixes = (build.prefix, build.prefix.rpartition(".")[0] + ".mlp")
        stacked = [one for one in prefixes if is_stacked(weights, f"{one}.experts.gate_up_proj")]
        self._prefix = prefix = stacked[0] if stacked else build.prefix
        routed = self._stacked() if stacked else self._separate(f"{prefix}.experts.*")
        self._gate_up, self._down = routed
        self._shared_gate_up, self._shared_down = self._separate(f"{prefix}.shared_expert")

    def shared_is_alike(self) -> bool:
        """Whether it is quantized as the routed experts are, and no gate is quantized."""
        pairs = ((self._gate_up, self._shared_gate_up), (self._down, self._shared_down))
        for routed, shared in pairs:
            first = read_experts(self._weights, self._method, routed, self._count, first=1)
            matrix = self._fused(shared)
            if first is None or matrix is None or not can_append(first, matrix):
                return False
        return all(isinstance(rows, Tensor) for rows in self._router_rows(with_shared=True))

    def router(self, *, with_shared: bool = False) -> Stack:
        router = to_kernel_layout(*self._router_rows(with_shared=with_shared))
        if with_shared and isinstance(router, Tensor):
            return functional.pad(router, (0, 0, 0, -len(router) % _ROUTER_ROW_STEP))
        return router

    def gate_up(self, *, with_shared: bool = False) -> Stack:
        return self._stack(self._gate_up, self._shared_gate_up if with_shared else None)

    def down(self, *, with_shared: bool = False) -> Stack:
        return self._stack(self._down, self._shared_down if with_shared else None)

    def gate_up_bias(self) -> Tensor:
        return torch.cat([self._bias(part) for part in self._gate_up], 1)

    def down_bias(self) -> Tensor:
        return self._bias(*self._down)

    def _bias(self, part: MatrixSlice) -> Tensor:
        rows, every = part.outputs, range(self._count)
        source: Weights = StackedExperts(self._weights, every, self._count)
        if "*" in part.name:
            source = SeparateExperts(self._weights, every)
        return source.read(f"{part.name}.bias", (rows.size,), rows.part)[:, rows.within_part]

    def _router_rows(self, *, with_shared: bool) -> list[LoadedMatrix]:
        rows = {self._layout.router: self._count}
        if with_shared and self._gates_shared:
            rows["shared_expert_gate"] = 1
        parts = (
            MatrixSlice(f"{self._prefix}.{name}", Split.whole(count), self._hidden)
            for name, count in rows.items()
        )
        return [self._method.read_slice(self._weights, part, exact=True) for part in parts]

    def _stack(self, routed: Sequence[MatrixSlice], shared: Sequence[MatrixSlice] | None) -> Stack:
        """One kernel takes all the experts, so they must share a layout."""
        last = self._fused(shared) if shared else None
        stack = read_experts(self._weights, self._method, routed, self._count, last=last)
        if stack is not None:
            return stack
        reason = f"{self._build.name('experts')} are not all quantized alike"
        if self._build.ranks.tp_size > 1:
            raise TooManyShardsError(f"{reason}, as with act-order on several shards", 1)
        raise StartupError(reason)

    def _fused(self, parts: Sequence[MatrixSlice]) -> Stack | None:
        return fuse_matrices([self._method.read_slice(self._weights, part) for part in parts])

    def _separate(self, expert: str) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        gate, up, down = (f"{expert}.{name}" for name in self._layout.projections)
        gate_up = [MatrixSlice(name, self._width, self._hidden) for name in (gate, up)]
        return gate_up, [MatrixSlice(down, self._hidden, self._width)]

    def _stacked(self) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        (size, part, _), name = self._width, f"{self._prefix}.experts"
        if self._layout.interleaved:
            order = [*range(0, 2 * len(part), 2), *range(1, 2 * len(part), 2)]
            rows = [Split(2 * size, range(2 * part.start, 2 * part.stop), order)]
        elif len(part) == size:
            rows = [Split.whole(2 * size)]
        else:
            rows = [Split(2 * size, range(at + part.start, at + part.stop)) for at in (0, size)]
        turned = self._layout.transposed
        gate_up = [MatrixSlice(f"{name}.gate_up_proj", one, self._hidden, turned) for one in rows]
        return gate_up, [MatrixSlice(f"{name}.down_proj", self._hidden, self._width, turned)]
