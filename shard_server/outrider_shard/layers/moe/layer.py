"""A mixture of experts (MoE). Each rank has a slice of every expert, so all have the same load."""

from dataclasses import replace

from torch import Tensor

from outrider_kernels.moe.reference import SWIGLU
from outrider_kernels.ops import Activation, Experts, PackedWeight, RMSNormWeights, TopKRouting
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import (
    BuildContext,
    Module,
    Parameter,
    check_positive,
    needs_restart,
)
from outrider_shard.layers.moe.checkpoint import ExpertReader, MoELayout
from outrider_shard.layers.moe.shared_expert import SharedExpert
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import Weights

_USUAL_LAYOUT = MoELayout()


class FusedMoE(Module):
    """A router and gated experts, with or without a shared expert."""

    _experts: Experts[PackedWeight]  # once loaded

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        routing: TopKRouting,
        activation: Activation = SWIGLU,
        bias: bool = False,
        shared_intermediate_size: int | None = None,
        layout: MoELayout = _USUAL_LAYOUT,
    ) -> None:
        """`bias` is for the router and the experts. The layer itself sets `routing.has_shared`."""
        check_positive(num_experts=num_experts, top_k=routing.top_k)
        check_positive(intermediate_size=intermediate_size)
        check_positive(shared_expert_intermediate_size=shared_intermediate_size)
        if routing.top_k > num_experts:
            raise ValueError("it sends a token to more experts than there are")

        def stack(name: str, *shape: int) -> Parameter:
            return Parameter(build.name(name), num_experts, *shape)

        self.gate = stack(f"{layout.router}.weight", hidden_size)
        self.gate_up_proj = stack("experts.gate_up_proj", 2 * intermediate_size, hidden_size)
        self.down_proj = stack("experts.down_proj", hidden_size, intermediate_size)
        self.gate_bias = self.gate_up_bias = self.down_bias = self.shared_expert = None
        if bias:
            self.gate_bias = stack(f"{layout.router}.bias")
            self.gate_up_bias = stack("experts.gate_up_proj_bias", 2 * intermediate_size)
            self.down_bias = stack("experts.down_proj_bias", hidden_size)
        self.expert_scales = stack(layout.expert_scales) if layout.expert_scales else None
        if shared_intermediate_size is not None:
            is_plain = activation == SWIGLU and not (bias or layout.expert_scales)
            assert is_plain, "a shared expert is a plain SwiGLU, and may join the routed ones"
            self.shared_expert = SharedExpert(
                build, hidden_size, shared_intermediate_size, has_gate=routing.gates_shared
            )
        self._width = build.tp_split(intermediate_size)
        self._routing, self._activation, self._layout = routing, activation, layout
        self._build, self._ops, self._ranks = build, build.ops, build.ranks

    def load_weights(self, weights: Weights) -> None:
        (count, hidden_size), ops = self.gate.shape, self._ops
        reader = ExpertReader(
            *(self._build, weights, count, hidden_size, self._width, self._layout),
            gates_shared=self._routing.gates_shared,
        )
        if self.gate.data is None and self._can_fold_shared_expert(reader):
            self.shared_expert, self._routing = None, replace(self._routing, has_shared=True)
        folded = self._routing.has_shared
        if folded and not (self.gate.data is None or reader.shared_is_alike()):
            raise needs_restart(f"{self._build.name('shared_expert')} is quantized in another way")
        self.gate.fill(ops.pack(reader.router(with_shared=folded)))
        count += folded
        gate_up = ops.pack_experts(reader.gate_up(with_shared=folded), count, gated=True)
        self.gate_up_proj.fill(gate_up)
        self.down_proj.fill(ops.pack_experts(reader.down(with_shared=folded), count))
        if self.gate_bias and self.gate_up_bias and self.down_bias:
            self.gate_bias.fill(self.gate_bias.read(weights))
            self.gate_up_bias.fill(reader.gate_up_bias())
            if self._ranks.tp_rank == 0:  # so that the all-reduce counts it once
                self.down_bias.fill(reader.down_bias())
        if self.expert_scales:
            self.expert_scales.fill(self.expert_scales.read(weights).float())
        extras = (self.gate_up_bias, self.down_bias, self.expert_scales)
        self._experts = Experts(
            *(self.gate_up_proj.data, self.down_proj.data, self._activation),
            *(one.data if one else None for one in extras),
        )
        super().load_weights(weights)

    def _can_fold_shared_expert(self, reader: ExpertReader) -> bool:
        """As one more expert of the stacks, it needs no kernel launch of its own."""
        if (shared := self.shared_expert) is None:
            return False
        linears = filter(None, (shared.gate_up_proj, shared.down_proj, shared.gate))
        is_as_wide = shared.down_proj.weight.shape[1] == self._width.size
        return is_as_wide and not any(one.lora for one in linears) and reader.shared_is_alike()

    def __call__(
        self,
        x: Normed,
        ctx: ForwardContext,
        *,
        residual: Tensor | None,
        router_input: Normed | None = None,
    ) -> Tensor:
        """residual + moe(x), in place; or without a residual, moe(x) as a new tensor.

        `router_input` is for a router that has a norm of its own.
        """

        def router(x: Tensor, norm: RMSNormWeights | None) -> Tensor:
            bias = self.gate_bias.data if self.gate_bias else None
            return self._ops.logits(*router_input or (x, norm), self.gate.data, bias)

        shared, is_split = self.shared_expert, self._ranks.tp_size > 1
        wide = shared.activations(x, ctx.lora_slots) if shared else None
        target = None if is_split else residual
        out = self._ops.fused_moe(target, *x, router, self._routing, self._experts)
        if shared and wide is not None:
            shared.down_proj(wide, out, ctx.lora_slots)
        if not is_split:
            return out
        out = self._ranks.all_reduce(out)
        return out if residual is None else residual.add_(out)
