"""The expert that every token takes, as dense layers: any width, any format, and LoRA."""

from dataclasses import replace

from torch import Tensor

from outrider_kernels.ops import Activation
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.layers.moe.checkpoint import MoELayout
from outrider_shard.layers.norm import Normed
from outrider_shard.quantization.methods import OnlineQuantMethod, QuantMethod
from outrider_shard.weights.splits import Split


class SharedExpert(Module):
    """mlp(x), times sigmoid(gate(x)) if it has a gate.

    It runs in two halves, between which the routed experts may change x.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        layout: MoELayout,
        *,
        has_gate: bool,
        scale: float,
    ) -> None:
        width = build.tp_split(intermediate_size)
        # It adds this rank's part alone: the MoE layer has one all-reduce for all its experts.
        mlp = replace(build.at(layout.shared), ranks=ParallelState())
        *ups, down = layout.shared_projections or layout.projections
        self.gate_up_proj = ColumnParallelLinear(
            mlp,
            "gate_up_proj" if len(set(ups)) > 1 else ups[0],
            hidden_size,
            [(name, width) for name in ups],
            swiglu=activation == Activation("silu"),
        )
        self.down_proj = RowParallelLinear(mlp, down, width, hidden_size, scale=scale)
        if isinstance(build.quant_method, OnlineQuantMethod):  # as a router, it stays exact
            build = replace(build, quant_method=QuantMethod())
        name = "shared_expert_gate"
        gate = ColumnParallelLinear(build, name, hidden_size, [(name, Split.whole(1))])
        self.gate = gate if has_gate else None
        self._ops, self._activation = build.ops, activation

    def activations(self, x: Normed, lora_slots: Tensor | None) -> Tensor:
        """The input of `down_proj`, with any gate applied."""
        wide = self.gate_up_proj(x, lora_slots)
        if not self._activation.is_gated:
            wide = wide.relu_().square_()
        elif limit := self._activation.limit:
            gates, values = wide.chunk(2, 1)
            gates, values = gates.clamp_(max=limit), values.clamp_(-limit, limit)
            wide = self._ops.act_and_mul(gates, values, "silu")
        return self._ops.sigmoid_gate(wide, self.gate(x, lora_slots)) if self.gate else wide
