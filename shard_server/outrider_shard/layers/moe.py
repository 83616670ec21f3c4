"""A mixture of experts (MoE). Each rank has a slice of every expert, so all have the same load."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from outrider_kernels.ops import TopKRouting
from outrider_kernels.quantized import QuantizedWeight
from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.quantization.unpacked import (
    LoadedMatrix,
    fuse_matrices,
    slice_matrix,
    to_kernel_layout,
)
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class FusedMoE(Module):
    """A softmax router and bias-free SwiGLU experts. Its input must have a pending RMSNorm."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        check_positive(num_experts=num_experts, top_k=top_k, intermediate_size=intermediate_size)
        if top_k > num_experts:
            raise ValueError("it sends a token to more experts than there are")
        self.gate = Parameter(build.name("gate.weight"), num_experts, hidden_size)
        self.gate_up_proj = Parameter(
            build.name("experts.gate_up_proj"), num_experts, 2 * intermediate_size, hidden_size
        )
        self.down_proj = Parameter(
            build.name("experts.down_proj"), num_experts, hidden_size, intermediate_size
        )
        self._width = Split(intermediate_size, build.ranks.tp_range(intermediate_size))
        self._expert_names = expert_names
        self._routing = TopKRouting(top_k, renormalize)
        self._build, self._ops, self._ranks = build, build.ops, build.ranks

    def load_weights(self, weights: Weights) -> None:
        # transformers 5 can also save all the experts in two tensors, and then always under "mlp".
        stacked_prefix = self._build.prefix.rpartition(".")[0] + ".mlp"
        is_stacked = f"{stacked_prefix}.experts.gate_up_proj" in weights
        prefix = stacked_prefix if is_stacked else self._build.prefix
        count, width, hidden = self.gate.shape[0], self._width, Split.whole(self.gate.shape[1])
        method = self._build.quant_method

        def stacked(name: str, shape: tuple[int, ...], expert: int) -> LoadedMatrix:
            one = weights.read(f"{prefix}.experts.{name}", shape, range(expert, expert + 1))
            return method.quantize(one[0])

        def separate(name: str, expert: int, outputs: Split, inputs: Split) -> LoadedMatrix:
            part = MatrixSlice(f"{prefix}.experts.{expert}.{name}", outputs, inputs)
            return method.read_slice(weights, part)

        def gate_up(expert: int) -> list[LoadedMatrix]:
            if is_stacked:
                both = stacked("gate_up_proj", self.gate_up_proj.shape, expert)
                starts = (width.part.start, width.size + width.part.start)
                return [slice_matrix(both, slice(start, start + width.taken)) for start in starts]
            return [separate(name, expert, width, hidden) for name in self._expert_names[:2]]

        def down(expert: int) -> list[LoadedMatrix]:
            if is_stacked:
                whole = stacked("down_proj", self.down_proj.shape, expert)
                return [slice_matrix(whole, slice(None), slice(width.part.start, width.part.stop))]
            return [separate(self._expert_names[2], expert, hidden, width)]

        router = MatrixSlice(f"{prefix}.gate", Split.whole(count), hidden)
        gate = to_kernel_layout(method.read_slice(weights, router, exact=True))
        self.gate.fill(self._ops.pack(gate))
        self.gate_up_proj.fill(self._ops.pack_experts(self._each(gate_up), count, gated=True))
        self.down_proj.fill(self._ops.pack_experts(self._each(down), count))

    def _each(
        self, read: Callable[[int], list[LoadedMatrix]]
    ) -> Iterator[Tensor | QuantizedWeight]:
        """Each expert's matrix in turn. One kernel takes them all, so they must share a layout."""
        layouts = set()
        for expert in range(self.gate.shape[0]):
            matrix = fuse_matrices(read(expert))
            tensors = matrix.tensors if isinstance(matrix, QuantizedWeight) else {}
            layouts.add(tuple((name, one.dtype, one.shape) for name, one in tensors.items()))
            if matrix is None or len(layouts) > 1:
                reason = f"{self._build.name('experts')} are not all quantized alike"
                if self._ranks.tp_size > 1:
                    raise TooManyShardsError(f"{reason}, as with act-order on several shards", 1)
                raise StartupError(reason)
            yield matrix

    def __call__(self, normed: Normed, ctx: ForwardContext, *, residual: Tensor) -> Tensor:
        """residual + moe(normed), in place."""
        x, norm = normed
        assert norm is not None
        scores = self._ops.logits(x, norm, self.gate.data)
        onto = residual if self._ranks.tp_size == 1 else torch.zeros_like(residual)
        experts = self.gate_up_proj.data, self.down_proj.data
        self._ops.fused_moe(onto, x, norm, scores, self._routing, *experts)
        return onto if onto is residual else residual.add_(self._ranks.all_reduce(onto))
