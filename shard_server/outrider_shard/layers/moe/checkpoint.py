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
from outrider_shard.weights.readers import Checkpoint, Weights
from outrider_shard.weights.splits import MatrixSlice, Split

_Parts = list[MatrixSlice]  # of one expert's matrix, one on top of the other

_ROUTER_ROW_STEP = 16  # cuBLAS is slow on results that are not aligned


class MoELayout(NamedTuple):
    """How a family's checkpoints name and arrange a MoE layer's tensors, within the layer.

    The experts may be separate, as `experts.N.<projection>`, or stacked. The tensors that are there
    decide which.
    """

    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # two without a gate
    transposed: bool | None = False  # a stack is [experts, inputs, outputs]; None: by its shape
    interleaved: bool = False  # in a stack, the outputs of gate and up alternate
    expert_scales: str | None = None  # a factor for each expert's output, if there are any
    correction_bias: str | None = None  # added to the router's weights, only to choose by them
    token_table: str | None = None  # the experts of each token id, in place of the router's choice
    shared: str = "shared_expert"
    shared_projections: tuple[str, ...] | None = None  # if others; one name twice is a fused matrix
    stacks: tuple[str, str] | None = None  # if not transformers' `experts.gate_up_proj` and so on

    @property
    def stack_names(self) -> tuple[str, str]:
        up = "gate_up_proj" if len(self.projections) == 3 else "up_proj"
        return self.stacks or (f"experts.{up}", "experts.down_proj")


class ExpertReader:
    """One layer's matrices. This rank has the `held` experts, and of each the part `width`.

    `shared` experts are slices of the shared MLP, each as wide as a routed one. They come after the
    routed ones, and any gate after the router's rows. That needs `shared_is_alike`.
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
        gates_shared: bool = False,
        held: range | None = None,
        latent_size: int | None = None,
    ) -> None:
        self._build, self._weights, self._method = build, weights, build.quant_method
        self._count, self._held = count, range(count) if held is None else held
        self._router_inputs = Split.whole(hidden_size)
        self._hidden, self._width = Split.whole(latent_size or hidden_size), width
        self._layout, self._gates_shared = layout, gates_shared
        # transformers 5 can also save separate experts as stacks, and then always under "mlp".
        prefixes = (build.prefix, build.prefix.rpartition(".")[0] + ".mlp")
        stacked = [one for one in prefixes if is_stacked(weights, f"{one}.{layout.stack_names[0]}")]
        self._prefix = prefix = stacked[0] if stacked else build.prefix
        separate = self._separate(f"{prefix}.experts.*", layout.projections, width)
        self._gate_up, self._down = self._stacked() if stacked else separate

    def shared_is_alike(self, shared: int) -> bool:
        """Whether they are quantized as the routed experts are, and no gate is quantized."""
        for routed, slices in zip((self._gate_up, self._down), self._shared(shared), strict=True):
            first = read_experts(
                self._weights, self._method, routed, self._count, wanted=self._held[:1]
            )
            for matrix in map(self._fused, slices):
                if first is None or matrix is None or not can_append(first, matrix):
                    return False
        return all(isinstance(rows, Tensor) for rows in self._router_rows(shared))

    def router(self, shared: int = 0) -> Stack:
        router = to_kernel_layout(*self._router_rows(shared))
        if shared and isinstance(router, Tensor):
            return functional.pad(router, (0, 0, 0, -len(router) % _ROUTER_ROW_STEP))
        return router

    def gate_up(self, shared: int = 0) -> Stack:
        return self._stack(self._gate_up, self._shared(shared)[0])

    def down(self, shared: int = 0) -> Stack:
        return self._stack(self._down, self._shared(shared)[1])

    def gate_up_bias(self) -> Tensor:
        return torch.cat([self._bias(part) for part in self._gate_up], 1)

    def down_bias(self) -> Tensor:
        return self._bias(*self._down)

    def exact(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor of the router that the model's dtype must not round."""
        name = f"{self._prefix}.{name}"
        tensor = self._weights.read(name, shape)  # which checks its shape
        if name in self._weights:
            tensor = self._weights.read_as_stored(name)
        return tensor.to(dtype, copy=True)

    def _bias(self, part: MatrixSlice) -> Tensor:
        rows = part.outputs
        source: Weights = StackedExperts(self._weights, self._held, self._count)
        if "*" in part.name:
            source = SeparateExperts(self._weights, self._held)
        return source.read(f"{part.name}.bias", (rows.size,), rows.part)[:, rows.within_part]

    def _router_rows(self, shared: int) -> list[LoadedMatrix]:
        rows = {self._layout.router: self._count}
        if shared and self._gates_shared:
            rows["shared_expert_gate"] = 1
        parts = (
            MatrixSlice(f"{self._prefix}.{name}", Split.whole(count), self._router_inputs)
            for name, count in rows.items()
        )
        return [self._method.read_slice(self._weights, part, exact=True) for part in parts]

    def _stack(self, routed: _Parts, shared: Sequence[_Parts]) -> Stack:
        """One kernel takes all the experts, so they must share a layout."""
        last = [matrix for parts in shared if (matrix := self._fused(parts)) is not None]
        stack = read_experts(
            self._weights, self._method, routed, self._count, wanted=self._held, last=last
        )
        if stack is not None:
            return stack
        reason = f"{self._build.name('experts')} are not all quantized alike"
        if self._build.ranks.tp_size > 1 and len(self._held) == self._count:
            raise TooManyShardsError(f"{reason}, as with act-order on several shards", 1)
        raise StartupError(reason)

    def _fused(self, parts: _Parts) -> Stack | None:
        return fuse_matrices([self._method.read_slice(self._weights, part) for part in parts])

    def _shared(self, count: int) -> tuple[list[_Parts], list[_Parts]]:
        (size, part, _), layout = self._width, self._layout
        name, names = f"{self._prefix}.{layout.shared}", layout.shared_projections
        widths = (_shifted(part, index * size, count * size) for index in range(count))
        each = [self._separate(name, names or layout.projections, width) for width in widths]
        return [up for up, _ in each], [down for _, down in each]

    def _separate(self, expert: str, names: Sequence[str], width: Split) -> tuple[_Parts, _Parts]:
        (*ups, down), (size, part, _) = (f"{expert}.{name}" for name in names), width
        gate_up = [
            MatrixSlice(
                name,
                _shifted(part, ups[:at].count(name) * size, ups.count(name) * size),
                self._hidden,
            )
            for at, name in enumerate(ups)
        ]
        return gate_up, [MatrixSlice(down, self._hidden, width)]

    def _stacked(self) -> tuple[_Parts, _Parts]:
        (size, part, _), halves = self._width, len(self._layout.projections) - 1
        up, down = (f"{self._prefix}.{name}" for name in self._layout.stack_names)
        if self._layout.interleaved:
            order = [*range(0, 2 * len(part), 2), *range(1, 2 * len(part), 2)]
            rows = [Split(2 * size, range(2 * part.start, 2 * part.stop), order)]
        elif len(part) == size:
            rows = [Split.whole(halves * size)]
        else:
            rows = [_shifted(part, half * size, halves * size) for half in range(halves)]
        if (turned := self._layout.transposed) is None:
            # Of the two, at most one is square.
            outputs = {up: halves * size, down: self._hidden.size}
            turned = isinstance(weights := self._weights, Checkpoint) and any(
                name in weights and weights.shape_of(name)[1] != rows
                for name, rows in outputs.items()
            )
        gate_up = [MatrixSlice(up, one, self._hidden, turned) for one in rows]
        return gate_up, [MatrixSlice(down, self._hidden, self._width, turned)]


def _shifted(part: range, offset: int, size: int) -> Split:
    return Split(size, range(offset + part.start, offset + part.stop))
