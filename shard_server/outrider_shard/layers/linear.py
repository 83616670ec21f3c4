"""Linear layers. They own tensor parallelism, the fusing of projections, quantization and LoRA."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from outrider_kernels.lora import LoRASlots
from outrider_kernels.norm_rope.reference import PlainActivation, activate
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.layers.norm import Normed
from outrider_shard.quantization.unpacked import LoadedMatrix, can_fuse, to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class LinearBase(Module):
    """A matrix made of `slices` of stored ones, whose outputs lie side by side."""

    def __init__(
        self, build: BuildContext, slices: Sequence[MatrixSlice], shape: tuple[int, int], bias: bool
    ) -> None:
        self.weight = Parameter(build.name("weight"), *shape)
        self.bias = Parameter(build.name("bias"), shape[0]) if bias else None
        self.slices = tuple(slices)
        self.lora: LoRASlots | None = None  # the model sets it before the weights are loaded
        self._ops = build.ops
        self._quant_method = build.quant_method


class ColumnParallelLinear(LinearBase):
    """From the hidden state to this rank's part of one or more projections, in one GEMM."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        input_size: int,
        outputs: Sequence[tuple[str, Split]],
        *,
        bias: bool = False,
        unbiased: Collection[str] = (),
        swiglu: bool = False,
        geglu: bool = False,
        transposed: bool = False,
    ) -> None:
        """`outputs` has each projection's stored name. Those of one name are stored fused.

        With `swiglu` there are two, and the result is silu(first) * second; `geglu` has GELU's
        tanh form for SiLU. A `transposed` matrix is stored as [inputs, outputs]. The
        projections named in `unbiased` have no bias, though the others do.
        """
        slices = []
        for index, (stored, (_, part, order)) in enumerate(outputs):
            sizes = [split.size * (other == stored) for other, split in outputs]
            start = sum(sizes[:index])
            rows = Split(sum(sizes), range(start + part.start, start + part.stop), order)
            slices.append(
                MatrixSlice(build.name(stored), rows, Split.whole(input_size), transposed)
            )
        output_size = sum(
            split.size * split.taken // max(len(split.part), 1) for _, split in outputs
        )
        super().__init__(build.at(name), slices, (output_size, input_size), bias)
        self._swiglu, self._geglu = swiglu, geglu
        self._unbiased = {build.name(stored) for stored in unbiased}
        self._is_fused = True

    def load_weights(self, weights: Weights) -> None:
        matrices = [self._quant_method.read_slice(weights, part) for part in self.slices]
        runs, pack = _fusable_runs(matrices), self._ops.pack
        joined = [to_kernel_layout(*matrices[run]) for run in runs]
        is_fused = len(runs) == 1 and self.lora is None
        self.weight.fill(
            pack(joined[0], gated=self._swiglu) if is_fused else [pack(one) for one in joined]
        )
        self._is_fused, self._gemm_widths = is_fused, [len(one) for one in joined]
        if self.bias:
            stored = [
                torch.zeros(part.outputs.taken, dtype=weights.dtype, device=weights.device)
                if part.name in self._unbiased
                else _read_bias(weights, part)
                for part in self.slices
            ]
            biases = [torch.cat(stored[run]) for run in runs]
            self.bias.fill(biases[0] if is_fused else biases)

    def __call__(self, x: Normed, lora_slots: Tensor | None = None) -> Tensor:
        ops = self._ops
        if self._is_fused:
            bias = self.bias.data if self.bias else None
            if self._geglu:
                return ops.linear_geglu(*x, self.weight.data, bias)
            return ops.linear(*x, self.weight.data, bias, gated=self._swiglu)
        parts = self._gemms(x)
        y = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if self.lora and lora_slots is not None:
            self.lora.add(y, *x, lora_slots)
        if not (self._swiglu or self._geglu):
            return y
        gates, values = y.chunk(2, 1)
        return ops.act_and_mul(gates, values, "silu" if self._swiglu else "gelu_tanh")

    def activated(
        self, x: Normed, activation: PlainActivation, lora_slots: Tensor | None = None
    ) -> Tensor:
        """For a projection without a gate."""
        if not self._is_fused:
            return activate(self(x, lora_slots), activation)
        bias = self.bias.data if self.bias else None
        return self._ops.linear_activated(*x, self.weight.data, bias, activation)

    def split(self, x: Normed, lora_slots: Tensor | None, widths: list[int]) -> Sequence[Tensor]:
        """The result in parts, whose rows may be strided. Separate GEMMs then need no copy."""
        if self.lora is None and not self._is_fused and widths == self._gemm_widths:
            return self._gemms(x)
        return self(x, lora_slots).split_with_sizes(widths, 1)

    def _gemms(self, x: Normed) -> list[Tensor]:
        """One for each run of projections that are quantized alike, without the activation."""
        weights = self.weight.data
        pairs = zip(weights, self.bias.data if self.bias else [None] * len(weights), strict=True)
        return [self._ops.linear(*x, *pair, gated=False) for pair in pairs]


def replicated_linear(
    build: BuildContext, name: str, inputs: int, outputs: int, *, bias: bool = False
) -> ColumnParallelLinear:
    """Every rank has all of it, so it needs no collective."""
    return ColumnParallelLinear(build, name, inputs, [(name, Split.whole(outputs))], bias=bias)


class RowParallelLinear(LinearBase):
    """From this rank's part of the inputs onto the residual stream, with an all-reduce."""

    def __init__(
        self,
        build: BuildContext,
        name: str,
        inputs: Split,
        output_size: int,
        *,
        bias: bool = False,
        scale: float = 1.0,
        transposed: bool = False,
    ) -> None:
        """`scale` multiplies what it adds to the residual stream."""
        whole = MatrixSlice(build.name(name), Split.whole(output_size), inputs, transposed)
        has_bias = bias and build.ranks.tp_rank == 0
        super().__init__(build.at(name), [whole], (output_size, inputs.size), has_bias)
        self._ranks = build.ranks
        self._scale = scale

    def load_weights(self, weights: Weights) -> None:
        (part,) = self.slices
        matrix = to_kernel_layout(self._quant_method.read_slice(weights, part))
        self.weight.fill(self._ops.pack(matrix))
        if self.bias:
            self.bias.fill(_read_bias(weights, part))

    def __call__(self, x: Tensor, residual: Tensor | None, lora_slots: Tensor | None) -> Tensor:
        """Adds its result to `residual` in place. Without one, the result is a new tensor."""
        ops, weight, bias = self._ops, self.weight.data, self.bias.data if self.bias else None
        if self._ranks.tp_size == 1 and residual is not None:
            ops.linear_add(residual, x, weight, bias, self._scale)
            if self.lora and lora_slots is not None:
                self.lora.add(residual, x, None, lora_slots, self._scale)
            return residual
        y = ops.linear(x, None, weight, bias, gated=False)
        if self.lora and lora_slots is not None:
            self.lora.add(y, x, None, lora_slots, 1.0)
        # Not by `alpha`, which a CPU rounds in another way at the end of a tensor.
        y = self._ranks.all_reduce(y if self._scale == 1 else y.mul_(self._scale))
        return y if residual is None else residual.add_(y)


def _fusable_runs(matrices: Sequence[LoadedMatrix]) -> list[slice]:
    starts = [at for at in range(1, len(matrices)) if not can_fuse(*matrices[at - 1 : at + 1])]
    return [slice(*ends) for ends in pairwise([0, *starts, len(matrices)])]


def _read_bias(weights: Weights, part: MatrixSlice) -> Tensor:
    rows = part.outputs
    return weights.read(f"{part.name}.bias", (rows.size,), rows.part)[rows.within_part]
