"""Reads this rank's part of a MoE layer's router and experts, in the layouts of checkpoints."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.module import BuildContext
from outrider_shard.quantization.experts import Stack, can_append, read_experts
from outrider_shard.quantization.unpacked import LoadedMatrix, fuse_matrices, to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split

_ROUTER_ROW_STEP = 16  # cuBLAS is slow on results that are not aligned


class ExpertReader:
    """One layer's matrices. `width` is this rank's part of an expert.

    `with_shared` puts the shared expert after the routed ones, and its gate after the router's
    rows. That needs a shared expert of their width, and `shared_is_alike`.
    """

    def __init__(
        self,
        build: BuildContext,
        weights: Weights,
        count: int,
        hidden_size: int,
        width: Split,
        names: tuple[str, str, str],
    ) -> None:
        self._build, self._weights, self._method = build, weights, build.quant_method
        self._count, self._hidden, self._width = count, Split.whole(hidden_size), width
        # transformers 5 can also save all the experts in two tensors, and then always under "mlp".
        stacked_prefix = build.prefix.rpartition(".")[0] + ".mlp"
        is_stacked = f"{stacked_prefix}.experts.gate_up_proj" in weights
        self._prefix = prefix = stacked_prefix if is_stacked else build.prefix
        routed = self._stacked() if is_stacked else self._separate(f"{prefix}.experts.*", names)
        self._gate_up, self._down = routed
        self._shared_gate_up, self._shared_down = self._separate(f"{prefix}.shared_expert", names)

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

    def _router_rows(self, *, with_shared: bool) -> list[LoadedMatrix]:
        rows = {"gate": self._count} | ({"shared_expert_gate": 1} if with_shared else {})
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

    def _separate(
        self, expert: str, names: tuple[str, str, str]
    ) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        gate, up, down = (f"{expert}.{name}" for name in names)
        gate_up = [MatrixSlice(name, self._width, self._hidden) for name in (gate, up)]
        return gate_up, [MatrixSlice(down, self._hidden, self._width)]

    def _stacked(self) -> tuple[list[MatrixSlice], list[MatrixSlice]]:
        (size, part, _), name = self._width, f"{self._prefix}.experts"
        halves = [part, range(size + part.start, size + part.stop)]
        gate_up = [
            MatrixSlice(f"{name}.gate_up_proj", Split(2 * size, rows), self._hidden)
            for rows in ([range(2 * size)] if len(part) == size else halves)
        ]
        return gate_up, [MatrixSlice(f"{name}.down_proj", self._hidden, self._width)]
