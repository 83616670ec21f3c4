"""Modules that take the place of a transformers model's linear layers and experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from outrider_kernels.lora import LoRASlots
from outrider_kernels.ops import Activation, Experts, PackedWeight, TopKRouting
from outrider_runtime.errors import StartupError
from outrider_shard.errors import TooManyShardsError, UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.quantization.experts import read_experts
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split

Sharding = Literal["outputs", "inputs"] | None  # what the ranks split among them


@dataclass(slots=True)
class PassAdapters:
    """Which tokens of the running pass have which adapter. A model's linear layers share one."""

    slots: Tensor | None = None


class ParallelLinear(nn.Module):
    """In place of an `nn.Linear`. Until it `is_local`, it takes and gives whole rows, as that does.

    A local one gives only this rank's outputs, or takes only its inputs.
    """

    def __init__(
        self,
        build: BuildContext,
        original: nn.Linear,
        sharding: Sharding,
        adapters: PassAdapters,
        *,
        is_head: bool,
    ) -> None:
        """`build.prefix` is its name in the model. A head gives float32."""
        super().__init__()
        self.out_features, self.in_features = original.out_features, original.in_features
        outputs, inputs = (
            Split(size, build.ranks.tp_range(size)) if sharding == side else Split.whole(size)
            for side, size in (("outputs", self.out_features), ("inputs", self.in_features))
        )
        self.part = MatrixSlice(build.prefix, outputs, inputs)
        self.sharding, self.is_local, self.is_head = sharding, False, is_head
        self.lora: LoRASlots | None = None
        self._has_bias = original.bias is not None
        self._build, self._adapters = build, adapters

    def load_weights(self, weights: Weights, stored_name: str, *, exact: bool) -> None:
        build, part = self._build, self.part._replace(name=stored_name)
        matrix = build.quant_method.read_slice(weights, part, exact=exact)
        self._weight, self._bias = build.ops.pack(to_kernel_layout(matrix)), None
        if self._has_bias:
            bias = weights.read(f"{stored_name}.bias", (self.out_features,), part.outputs.part)
            if not (self.sharding == "inputs" and build.ranks.tp_rank):  # to be summed only once
                self._bias = bias

    @property
    def weight(self) -> Tensor:
        """It is packed, and may be quantized or a slice, so a model's code cannot use it."""
        raise UnsupportedError(f"its code reads the weights of {self.part.name}")

    bias = weight

    def forward(self, x: Tensor) -> Tensor:
        ops, ranks = self._build.ops, self._build.ranks
        if not x.numel():
            taken = self.part.outputs.taken if self.is_local else self.out_features
            return x.new_empty(*x.shape[:-1], taken, dtype=torch.float32 if self.is_head else None)
        rows = x.reshape(-1, x.shape[-1])
        if self.sharding == "inputs" and not self.is_local:
            rows = rows[:, self.part.inputs.within_whole]
        if rows.shape[1] != self.part.inputs.taken:
            raise UnsupportedError(f"{self.part.name} is given {rows.shape[1]} inputs")
        rows = rows.contiguous()
        if self.is_head:
            y = ops.logits(rows, None, self._weight, self._bias)
        else:
            y = ops.linear(rows, None, self._weight, self._bias, gated=False)
        if self.lora and self._adapters.slots is not None:
            self.lora.add(y, rows, None, self._adapters.slots)
        if self.sharding == "inputs":
            y = ranks.all_reduce(y)
        elif self.sharding == "outputs" and not self.is_local:
            y = ranks.all_gather_columns(y, self.out_features)
        return y.view(*x.shape[:-1], -1)


class ParallelExperts(nn.Module):
    """In place of experts on transformers' interface. Each rank has a slice of every expert.

    The model's own router still chooses among them.
    """

    def __init__(self, build: BuildContext, shape: Sequence[int], activation: Activation) -> None:
        """`shape` is that of `down_proj`: [experts, hidden size, width]."""
        super().__init__()
        self.num_experts, hidden_size, width = shape
        self._hidden, self._width = Split.whole(hidden_size), build.tp_split(width)
        self._build, self._activation = build, activation

    def load_weights(self, weights: Weights, gate_up: Sequence[str], down: str) -> None:
        """`gate_up` has the stored name of a stack, or two with a `*` for an expert's number."""
        (size, part, _), hidden = self._width, self._hidden
        if len(gate_up) == 2:
            ups = [MatrixSlice(name, self._width, hidden) for name in gate_up]
        else:
            halves = (Split(2 * size, range(at + part.start, at + part.stop)) for at in (0, size))
            ups = [MatrixSlice(gate_up[0], half, hidden) for half in halves]
        up = self._read(weights, ups, gated=True)
        downs = [MatrixSlice(down, hidden, self._width)]
        self._experts = Experts(up, self._read(weights, downs, gated=False), self._activation)

    def _read(self, weights: Weights, parts: list[MatrixSlice], *, gated: bool) -> PackedWeight:
        build = self._build
        if (stack := read_experts(weights, build.quant_method, parts, self.num_experts)) is None:
            reason = f"{build.prefix} are not all quantized alike"
            if build.ranks.tp_size > 1:
                raise TooManyShardsError(f"{reason}, as with act-order on several shards", 1)
            raise StartupError(reason)
        return build.ops.pack_experts(stack, self.num_experts, gated=gated)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden size], and two of [tokens, top_k]."""
        (tokens, top_k), x = top_k_index.shape, hidden_states.contiguous()
        if x.shape != (tokens, self._hidden.size) or top_k_weights.shape != (tokens, top_k):
            raise UnsupportedError(f"{self._build.prefix} are called in an unknown way")
        routing = TopKRouting(top_k, renormalize=False, scoring="given")
        experts = replace(self._experts, fixed_ids=top_k_index.int().contiguous())
        shares = top_k_weights.float().contiguous()
        out = self._build.ops.fused_moe(None, x, None, lambda *_: shares, routing, experts)
        return self._build.ranks.all_reduce(out)
