"""The expert that every token takes, as dense layers: any width, any format, and LoRA."""

from dataclasses import replace

from torch import Tensor

from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.layers.norm import Normed
from outrider_shard.quantization.methods import OnlineQuantMethod, QuantMethod
from outrider_shard.weights.splits import Split


class SharedExpert(Module):
    """mlp(x), times sigmoid(gate(x)) if it has a gate.

    It runs in two halves, between which the routed experts may change x.
    """

    def __init__(
        self, build: BuildContext, hidden_size: int, intermediate_size: int, *, has_gate: bool
    ) -> None:
        width = build.tp_split(intermediate_size)
        # It adds this rank's part alone: the MoE layer has one all-reduce for all its experts.
        mlp = replace(build.at("shared_expert"), ranks=ParallelState())
        halves = [("gate_proj", width), ("up_proj", width)]
        self.gate_up_proj = ColumnParallelLinear(
            mlp, "gate_up_proj", hidden_size, halves, swiglu=True
        )
        self.down_proj = RowParallelLinear(mlp, "down_proj", width, hidden_size)
        if isinstance(build.quant_method, OnlineQuantMethod):  # as a router, it stays exact
            build = replace(build, quant_method=QuantMethod())
        name = "shared_expert_gate"
        gate = ColumnParallelLinear(build, name, hidden_size, [(name, Split.whole(1))])
        self.gate = gate if has_gate else None
        self._ops = build.ops

    def activations(self, x: Normed, lora_slots: Tensor | None) -> Tensor:
        """The input of `down_proj`, with any gate applied."""
        wide = self.gate_up_proj(x, lora_slots)
        return self._ops.sigmoid_gate(wide, self.gate(x, lora_slots)) if self.gate else wide
