"""A mixture of experts (MoE). Each rank has a slice of every expert, so all have the same load."""

from dataclasses import replace

from torch import Tensor

from outrider_kernels.ops import Experts, RMSNormWeights, TopKRouting
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import (
    BuildContext,
    Module,
    Parameter,
    check_positive,
    needs_restart,
)
from outrider_shard.layers.moe.checkpoint import ExpertReader
from outrider_shard.layers.moe.shared_expert import SharedExpert
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class FusedMoE(Module):
    """A softmax router and bias-free SwiGLU experts, with or without a gated shared expert."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        intermediate_size: int,
        *,
        num_experts: int,
        top_k: int,
        renormalize: bool,
        shared_intermediate_size: int | None = None,
        expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        check_positive(num_experts=num_experts, top_k=top_k, intermediate_size=intermediate_size)
        check_positive(shared_expert_intermediate_size=shared_intermediate_size)
        if top_k > num_experts:
            raise ValueError("it sends a token to more experts than there are")
        self.gate = Parameter(build.name("gate.weight"), num_experts, hidden_size)
        self.gate_up_proj = Parameter(
            build.name("experts.gate_up_proj"), num_experts, 2 * intermediate_size, hidden_size
        )
        self.down_proj = Parameter(
            build.name("experts.down_proj"), num_experts, hidden_size, intermediate_size
        )
        self.shared_expert = None
        if shared_intermediate_size is not None:
            self.shared_expert = SharedExpert(build, hidden_size, shared_intermediate_size)
        self._width = Split(intermediate_size, build.ranks.tp_range(intermediate_size))
        self._expert_names = expert_names
        self._routing = TopKRouting(top_k, renormalize)
        self._build, self._ops, self._ranks = build, build.ops, build.ranks

    def load_weights(self, weights: Weights) -> None:
        count, hidden_size = self.gate.shape
        ops, names = self._ops, self._expert_names
        reader = ExpertReader(self._build, weights, count, hidden_size, self._width, names)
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
        super().load_weights(weights)

    def _can_fold_shared_expert(self, reader: ExpertReader) -> bool:
        """As one more expert of the stacks, it needs no kernel launch of its own."""
        if (shared := self.shared_expert) is None:
            return False
        linears = (shared.gate_up_proj, shared.down_proj, shared.gate)
        is_as_wide = shared.down_proj.weight.shape[1] == self._width.size
        return is_as_wide and not any(one.lora for one in linears) and reader.shared_is_alike()

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        """residual + moe(x), in place; or without a residual, moe(x) as a new tensor."""
        shared, is_split = self.shared_expert, self._ranks.tp_size > 1
        wide = shared.activations(x, ctx.lora_slots) if shared else None
        experts = self._routing, Experts(self.gate_up_proj.data, self.down_proj.data)
        out = self._ops.fused_moe(None if is_split else residual, *x, self._scores, *experts)
        if shared and wide is not None:
            shared.down_proj(wide, out, ctx.lora_slots, None)
        if not is_split:
            return out
        out = self._ranks.all_reduce(out)
        return out if residual is None else residual.add_(out)

    def _scores(self, x: Tensor, norm: RMSNormWeights | None) -> Tensor:
        return self._ops.logits(x, norm, self.gate.data)
