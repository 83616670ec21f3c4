"""Mamba2's mixer. Tensor parallelism splits its heads, which stay with their group's B and C."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from outrider_kernels.state_space import GatedNorm, Mamba2Weights, ScanWeights, StateSpaceSpec
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import StateCacheSpec
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.state_space.mixer import CausalConv, StateSpaceMixer, fill_float32
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class Mamba2Mixer(StateSpaceMixer):
    """A projection to z, x, B, C and dt, a convolution, the scan, and a gated norm by group."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        num_groups: int,
        state_size: int,
        conv_kernel: int,
        conv_bias: bool,
        input_bias: bool,
        output_bias: bool,
        norm_eps: float | None,
        dt_limit: Sequence[float] | None,
        input_scales: Sequence[float] | None = None,
        output_scale: float = 1.0,
    ) -> None:
        """Without `norm_eps` it has no norm. `input_scales` multiply z, x, B, C and dt."""
        check_positive(mamba_heads=num_heads, mamba_head_dim=head_dim)
        check_positive(mamba_groups=num_groups, state_size=state_size)
        if num_heads % num_groups:
            raise ValueError("its Mamba heads are no multiple of their groups")
        heads, groups = share_heads(num_heads, num_groups, build.ranks)
        super().__init__(
            build,
            StateCacheSpec(num_groups, num_heads, state_size, head_dim),
            StateSpaceSpec.mamba2(len(heads), head_dim, len(groups), state_size),
        )
        x = Split.of_heads(num_heads, heads, head_dim)
        b = Split.of_heads(num_groups, groups, state_size)
        parts = (x, x, b, b, Split(num_heads, heads))
        outputs = [("in_proj", part) for part in parts]
        self.in_proj = ColumnParallelLinear(build, "in_proj", hidden_size, outputs, bias=input_bias)
        self.conv1d = CausalConv(build.at("conv1d"), (x, b, b), conv_kernel, bias=conv_bias)
        self.a_log = Parameter(build.name("A_log"), num_heads)
        self.dt_bias = Parameter(build.name("dt_bias"), num_heads)
        self.skip = Parameter(build.name("D"), num_heads)
        self.norm = None if norm_eps is None else Parameter(build.name("norm.weight"), x.size)
        self.out_proj = RowParallelLinear(
            build, "out_proj", x, hidden_size, bias=output_bias, scale=output_scale
        )
        self._scaled_parts = list(zip(input_scales, parts, strict=True)) if input_scales else []
        self._input_scales: Tensor | None = None
        self._norm_across_ranks: GatedNorm | None = None
        self._dt_min, self._dt_max = map(float, dt_limit or (0, math.inf))
        self._heads, self._groups, self._x, self._eps = heads, groups, x, norm_eps or 0.0
        self._ranks = build.ranks

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        scan = ScanWeights(
            fill_float32(self.a_log, weights, self._heads, exp=True),
            fill_float32(self.dt_bias, weights, self._heads),
            fill_float32(self.skip, weights, self._heads),
            *(self._dt_min, self._dt_max),
        )
        norm, groups = None, self.cache_spec.key_heads
        if self.norm:
            gains = fill_float32(self.norm, weights, self._x.part)
            norm = GatedNorm(gains, self._x.size // groups, self._eps)
        local_norm, self._norm_across_ranks = (
            (None, norm) if self._ranks.tp_size > groups else (norm, None)
        )
        self._kernel_args = Mamba2Weights(self.conv1d.kernel_args, scan, local_norm)
        if self._scaled_parts and self._input_scales is None:
            scales = [scale for scale, part in self._scaled_parts for _ in part.part]
            self._input_scales = torch.tensor(scales, dtype=torch.float32, device=weights.device)

    def mix(self, x: Normed, ctx: ForwardContext, cache: Tensor) -> Tensor:
        projected = self.in_proj(x, ctx.lora_slots)
        if self._input_scales is not None:
            projected.mul_(self._input_scales)
        out = projected.new_empty(len(projected), self._channels)
        for span, kernel in ctx.batch.kernels(self.cache_spec):
            kernel.mamba2(projected[span], self._kernel_args, cache, out[span])
        if norm := self._norm_across_ranks:
            self._normalize_across_ranks(out, norm)
        return out

    def _normalize_across_ranks(self, gated: Tensor, norm: GatedNorm) -> None:
        """In place, where each rank has a part of one group. They add up its squares.

        Those are summed in float64, so that the order, which follows the batch, does not show.
        """
        squares = gated.new_zeros(len(gated), self.cache_spec.key_heads, dtype=torch.float32)
        own = squares[:, self._groups.start, None]
        own.copy_(torch.linalg.vector_norm(gated, dim=1, keepdim=True, dtype=torch.float64) ** 2)
        self._ranks.all_reduce(squares)
        gated.copy_(gated * (own / norm.group_size + norm.eps).rsqrt() * norm.weight)
