"""A mixture of experts (MoE).

A rank has a slice of every expert, so that all have the same load; or under expert parallelism,
some whole experts. Either way it sees every token, and one all-reduce sums the ranks' results.
"""

from dataclasses import replace

import torch
from torch import Tensor

from outrider_kernels.moe.reference import SWIGLU
from outrider_kernels.ops import Activation, Experts, PackedWeight, RMSNormWeights, TopKRouting
from outrider_runtime.errors import StartupError
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import (
    BuildContext,
    Module,
    Parameter,
    check_positive,
    needs_restart,
)
from outrider_shard.layers.moe.checkpoint import ExpertReader, MoELayout
from outrider_shard.layers.moe.latent import LatentProjections
from outrider_shard.layers.moe.shared_expert import SharedExpert
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import RandomWeights, Weights
from outrider_shard.weights.splits import Split

_USUAL_LAYOUT = MoELayout()
_MAX_FOLDED = 4  # a wider shared expert is faster as dense layers


class FusedMoE(Module):
    """A router and its experts, with or without a shared expert."""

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
        latent_size: int | None = None,
        output_scale: float = 1.0,
        vocab_size: int = 0,
    ) -> None:
        """`bias` is for the router and the experts, and `vocab_size` for `layout.token_table`.

        With a `latent_size`, the routed experts work between two projections to and from it.
        The layer itself sets the fields of `routing` that count shared and other ranks' experts.
        """
        check_positive(num_experts=num_experts, top_k=routing.top_k, moe_latent_size=latent_size)
        check_positive(intermediate_size=intermediate_size)
        check_positive(shared_expert_intermediate_size=shared_intermediate_size)
        _check_routing(routing, num_experts)
        assert routing.scoring != "softmax" or not (layout.correction_bias or layout.token_table)
        if not activation.is_gated:
            layout = layout._replace(projections=layout.projections[-2:])

        def stack(name: str, *shape: int) -> Parameter:
            return Parameter(build.name(name), num_experts, *shape)

        (up, down), inner = layout.stack_names, latent_size or hidden_size
        rows = (2 if activation.is_gated else 1) * intermediate_size
        self.gate = stack(f"{layout.router}.weight", hidden_size)
        self.gate_up_proj = stack(up, rows, inner)
        self.down_proj = stack(down, inner, intermediate_size)
        self.gate_bias = self.gate_up_bias = self.down_bias = None
        if bias:
            self.gate_bias = stack(f"{layout.router}.bias")
            self.gate_up_bias, self.down_bias = (
                stack(f"{up}_bias", rows),
                stack(f"{down}_bias", inner),
            )
        self.expert_scales = stack(layout.expert_scales) if layout.expert_scales else None
        self.correction_bias = stack(layout.correction_bias) if layout.correction_bias else None
        self.token_table = self.shared_expert = None
        if layout.token_table:
            self.token_table = Parameter(build.name(layout.token_table), vocab_size, routing.top_k)
        self.latent = LatentProjections(build, hidden_size, latent_size) if latent_size else None
        if shared_intermediate_size is not None:
            assert activation.kind in ("silu", "relu2")
            assert not (bias or layout.expert_scales), "a shared expert may join the routed ones"
            self.shared_expert = SharedExpert(
                *(build, hidden_size, shared_intermediate_size, activation, layout),
                has_gate=routing.gates_shared,
                scale=output_scale,
            )
        # The routed experts that this rank has, and its part of each.
        self.held, self._width = range(num_experts), build.tp_split(intermediate_size)
        if build.ranks.expert_parallel and num_experts >= build.ranks.tp_size:
            self.held, self._width = (
                build.ranks.tp_range(num_experts),
                Split.whole(intermediate_size),
            )
        before, after = self.held.start, num_experts - self.held.stop
        self._routing = replace(routing, experts_before=before, experts_after=after)
        if routing.top_groups == routing.groups:
            self._routing = replace(self._routing, groups=1, top_groups=1)
        self._activation, self._layout, self._output_scale = activation, layout, output_scale
        self._build, self._ops, self._ranks = build, build.ops, build.ranks
        self._output_scales: Tensor | None = None

    def load_weights(self, weights: Weights) -> None:
        (count, hidden_size), ops, held = self.gate.shape, self._ops, self.held
        reader = ExpertReader(
            *(self._build, weights, count, hidden_size, self._width, self._layout),
            gates_shared=self._routing.gates_shared,
            held=held,
            latent_size=self.down_proj.shape[1],
        )
        if self.gate.data is None and (folded := self._foldable_shared_experts(reader)):
            self.shared_expert, self._routing = None, replace(self._routing, shared_experts=folded)
        folded = self._routing.shared_experts
        if folded and not (self.gate.data is None or reader.shared_is_alike(folded)):
            name = self._build.name(self._layout.shared)
            raise needs_restart(f"{name} is quantized in another way")
        self.gate.fill(ops.pack(reader.router(folded)))
        count, gated = len(held) + folded, self._activation.is_gated
        self.gate_up_proj.fill(ops.pack_experts(reader.gate_up(folded), count, gated=gated))
        self.down_proj.fill(ops.pack_experts(reader.down(folded), count))
        if self.gate_bias and self.gate_up_bias and self.down_bias:
            self.gate_bias.fill(self.gate_bias.read(weights))
            self.gate_up_bias.fill(reader.gate_up_bias())
            # The all-reduce must count each expert's once.
            if self._routing.experts_elsewhere or self._ranks.tp_rank == 0:
                self.down_bias.fill(reader.down_bias())
        if self.expert_scales:
            self.expert_scales.fill(
                self.expert_scales.read(weights, held).float() * self._output_scale
            )
        elif self._output_scale != 1 and self._output_scales is None:
            self._output_scales = torch.full(
                [count], float(self._output_scale), device=weights.device
            )
        self._load_choices(reader, weights)
        self._experts = Experts(
            self.gate_up_proj.data,
            self.down_proj.data,
            self._activation,
            up_bias=self.gate_up_bias.data if self.gate_up_bias else None,
            down_bias=self.down_bias.data if self.down_bias else None,
            scales=self.expert_scales.data if self.expert_scales else self._output_scales,
            correction_bias=self.correction_bias.data if self.correction_bias else None,
        )
        super().load_weights(weights)

    def _load_choices(self, reader: ExpertReader, weights: Weights) -> None:
        if (bias := self.correction_bias) and (name := self._layout.correction_bias):
            bias.fill(reader.exact(name, bias.shape, torch.float32))
        if (table := self.token_table) and (name := self._layout.token_table):
            ids = reader.exact(name, table.shape, torch.int32)
            if ids.min() < 0 or ids.max() >= self.gate.shape[0]:
                raise StartupError(f"the weight {table.name} names an expert that does not exist")
            if isinstance(weights, RandomWeights):  # or all tokens would take the first expert
                ids = torch.arange(ids.numel()).to(ids).view_as(ids) % self.gate.shape[0]
            table.fill(ids)

    def _foldable_shared_experts(self, reader: ExpertReader) -> int:
        """As more experts of the stacks, the shared one needs no kernel launch of its own.

        Under expert parallelism it stays dense and sliced, so that every rank has a like part.
        """
        if (shared := self.shared_expert) is None or self.latent or self._routing.experts_elsewhere:
            return 0
        linears = filter(None, (shared.gate_up_proj, shared.down_proj, shared.gate))
        count, rest = divmod(shared.down_proj.weight.shape[1], self._width.size)
        if rest or count > (1 if shared.gate else _MAX_FOLDED) or any(one.lora for one in linears):
            return 0
        return count if reader.shared_is_alike(count) else 0

    def __call__(
        self,
        x: Normed,
        ctx: ForwardContext,
        *,
        residual: Tensor | None,
        router_input: Normed | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """residual + moe(x), in place; or without a residual, moe(x) as a new tensor.

        `router_input` is for a router that has a norm of its own, and `token_ids` for a table.
        """

        def router(x: Tensor, norm: RMSNormWeights | None) -> Tensor:
            bias = self.gate_bias.data if self.gate_bias else None
            return self._ops.logits(*router_input or (x, norm), self.gate.data, bias)

        shared, is_split = self.shared_expert, self._ranks.tp_size > 1
        wide = shared.activations(x, ctx.lora_slots) if shared else None
        target, experts = None if is_split else residual, self._experts
        if self.token_table:
            assert token_ids is not None
            experts = replace(experts, fixed_ids=self.token_table.data.index_select(0, token_ids))
        if latent := self.latent:
            router_input, inner = router_input or x, latent.fc1(x, ctx.lora_slots)
            out = self._ops.fused_moe(None, inner, None, router, self._routing, experts)
            out = latent.fc2(out, target, ctx.lora_slots)
        else:
            out = self._ops.fused_moe(target, *x, router, self._routing, experts)
        if shared and wide is not None:
            shared.down_proj(wide, out, ctx.lora_slots)
        if not is_split:
            return out
        out = self._ranks.all_reduce(out)
        return out if residual is None else residual.add_(out)


def _check_routing(routing: TopKRouting, experts: int) -> None:
    check_positive(n_group=routing.groups, topk_group=routing.top_groups)
    size, rest = divmod(experts, routing.groups)
    if rest or routing.top_groups > routing.groups:
        raise ValueError(f"it cannot take {routing.top_groups} of {routing.groups} equal groups")
    if routing.top_k > size * routing.top_groups:
        raise ValueError("it sends a token to more experts than there are")
    if size < 2 and routing.scoring != "softmax" and routing.top_groups < routing.groups:
        raise ValueError("its groups of experts have fewer than two each")
