"""Linear attention by the gated delta rule. It keeps a state in place of keys and values."""

from typing import Literal

import torch
from torch import Tensor

from outrider_kernels.linear_attention import CONV_KERNEL_SIZE, DeltaRuleSpec, DeltaRuleWeights
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import LayerCache, StateCacheSpec
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class GatedDeltaNet(Module):
    """Projections, a short causal convolution, the delta rule, and a gated norm of its output."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        eps: float,
        gate_activation: Literal["silu", "sigmoid"] = "silu",
        interleaved: bool = False,
    ) -> None:
        """If `interleaved`, as in Qwen3-Next, the projections are stored key head by key head."""
        self.cache_spec = StateCacheSpec(num_key_heads, num_value_heads, key_dim, value_dim)
        check_positive(**self.cache_spec._asdict())
        if num_value_heads % num_key_heads:
            raise ValueError("its linear value heads are no multiple of their key heads")
        value_heads, key_heads = share_heads(num_value_heads, num_key_heads, build.ranks)
        local = DeltaRuleSpec(len(key_heads), len(value_heads), key_dim, value_dim)
        self.cache = LayerCache(
            self.cache_spec, local, local.cache_shape, torch.float32, build.device
        )

        keys = Split.of_heads(num_key_heads, key_heads, key_dim)
        values = Split.of_heads(num_value_heads, value_heads, value_dim)
        per_head = Split(num_value_heads, value_heads)
        if interleaved:
            qkvz = _by_key_head(num_key_heads, [keys, keys, values, values])
            beta_dt = _by_key_head(num_key_heads, [per_head, per_head])
            outputs = [("in_proj_qkvz", qkvz), ("in_proj_ba", beta_dt)]
        else:
            outputs = [("in_proj_qkv", split) for split in (keys, keys, values)]
            outputs += [("in_proj_z", values), ("in_proj_b", per_head), ("in_proj_a", per_head)]
        self._conv_splits = (keys, keys, values)
        self._widths = [2 * (keys.taken + values.taken), 2 * per_head.taken]
        self.in_proj = ColumnParallelLinear(build, "in_proj", hidden_size, outputs)
        self.out_proj = RowParallelLinear(build, "out_proj", values, hidden_size)
        channels = 2 * keys.size + values.size
        self.conv1d = Parameter(build.name("conv1d.weight"), channels, 1, CONV_KERNEL_SIZE)
        self.a_log = Parameter(build.name("A_log"), num_value_heads)
        self.dt_bias = Parameter(build.name("dt_bias"), num_value_heads)
        self.norm = Parameter(build.name("norm.weight"), value_dim)
        self._value_heads, self._output_size = value_heads, local.channels[-1]
        self._eps, self._gate_activation = eps, gate_activation

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        stored = self.conv1d.read(weights)[:, 0].split([one.size for one in self._conv_splits])
        taps = [
            one[split.within_whole] for one, split in zip(stored, self._conv_splits, strict=True)
        ]
        self.conv1d.fill(torch.cat(taps).T.float().contiguous())
        self.a_log.fill(self.a_log.read(weights, self._value_heads).float().exp())
        self.dt_bias.fill(self.dt_bias.read(weights, self._value_heads).float())
        self.norm.fill(self.norm.read(weights).float())
        self._kernel_args = DeltaRuleWeights(
            *(self.conv1d.data, self.a_log.data, self.dt_bias.data, self.norm.data),
            *(self._eps, self._gate_activation),
        )

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor) -> Tensor:
        """residual + attention(x), in place. The last layer gives only the wanted rows."""
        projected, beta_dt = self.in_proj.split(x, ctx.lora_slots, self._widths)
        out = projected.new_empty(len(projected), self._output_size)
        for span, rule in ctx.batch.kernels(self.cache_spec):
            rule.run(projected[span], beta_dt[span], self._kernel_args, ctx.cache, out[span])
        if ctx.output_indices is not None:
            out, residual = ctx.prune(out), ctx.prune(residual)
        return self.out_proj(out, residual, ctx.lora_slots)


def _by_key_head(key_heads: int, projections: list[Split]) -> Split:
    """Takes one projection after another from a matrix that has each key head's rows together."""
    widths = [split.size // key_heads for split in projections]
    stride, rows = sum(widths), list[int]()
    for index, (split, width) in enumerate(zip(projections, widths, strict=True)):
        start = sum(widths[:index])
        rows += [at // width * stride + start + at % width for at in split.part]
    part = range(min(rows) // stride * stride, (max(rows) // stride + 1) * stride)
    return Split(key_heads * stride, part, [row - part.start for row in rows])
