"""Linear attention by the gated delta rule. It keeps a state in place of keys and values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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
from outrider_shard.layers.state_space.mixer import fill_float32
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class DeltaRuleLayer(Module, ABC):
    """Projections, a short causal convolution, the delta rule, and a gated norm of its output."""

    cache_spec: StateCacheSpec
    cache: LayerCache
    out_proj: RowParallelLinear
    _output_size: int
    _kernel_args: DeltaRuleWeights  # once loaded

    @abstractmethod
    def project(self, x: Normed, lora_slots: Tensor | None) -> Sequence[Tensor]:
        """The two inputs of `DeltaRule.run`."""

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor) -> Tensor:
        """residual + attention(x), in place. The last layer gives only the wanted rows."""
        projected, beta_dt = self.project(x, ctx.lora_slots)
        out = projected.new_empty(len(projected), self._output_size)
        for span, rule in ctx.batch.kernels(self.cache_spec):
            rule.run(projected[span], beta_dt[span], self._kernel_args, ctx.cache, out[span])
        if ctx.output_indices is not None:
            out, residual = ctx.prune(out), ctx.prune(residual)
        return self.out_proj(out, residual, ctx.lora_slots)


class GatedDeltaNet(DeltaRuleLayer):
    """Each value head has one decay, and several may share a key head."""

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
        fill_float32(self.a_log, weights, self._value_heads, exp=True)
        fill_float32(self.dt_bias, weights, self._value_heads)
        self.norm.fill(self.norm.read(weights).float())
        self._kernel_args = DeltaRuleWeights(
            *(self.conv1d.data, self.a_log.data, self.dt_bias.data, self.norm.data),
            *(self._eps, self._gate_activation),
        )

    def project(self, x: Normed, lora_slots: Tensor | None) -> Sequence[Tensor]:
        return self.in_proj.split(x, lora_slots, self._widths)


class KimiDeltaAttention(DeltaRuleLayer):
    """KDA. Each channel of a key has its own decay. Decays and gates have low-rank projections."""

    def __init__(
        self, build: BuildContext, hidden_size: int, *, num_heads: int, head_dim: int, eps: float
    ) -> None:
        check_positive(linear_num_heads=num_heads, linear_head_dim=head_dim)
        self.cache_spec = StateCacheSpec(num_heads, num_heads, head_dim, head_dim)
        self._heads = heads = share_heads(num_heads, num_heads, build.ranks).query
        local = DeltaRuleSpec(len(heads), len(heads), head_dim, head_dim, decays_by_channel=True)
        self.cache = LayerCache(
            self.cache_spec, local, local.cache_shape, torch.float32, build.device
        )
        self._channels = channels = Split.of_heads(num_heads, heads, head_dim)
        outputs = [(f"{name}_proj", channels) for name in "qkv"]
        outputs += [(f"{name}_a_proj", Split.whole(head_dim)) for name in "fg"]
        outputs += [("b_proj", Split(num_heads, heads))]
        self.in_proj = ColumnParallelLinear(build, "in_proj", hidden_size, outputs)
        self.f_b_proj, self.g_b_proj = (
            ColumnParallelLinear(build, name, head_dim, [(name, channels)])
            for name in ("f_b_proj", "g_b_proj")
        )
        self.out_proj = RowParallelLinear(build, "o_proj", channels, hidden_size)
        self.conv1d = Parameter(build.name("conv1d.weight"), 3 * channels.size, 1, CONV_KERNEL_SIZE)
        self._conv_names = [build.name(f"{name}_conv1d.weight") for name in "qkv"]
        self.a_log = Parameter(build.name("A_log"), 1, 1, num_heads, 1)
        self.dt_bias = Parameter(build.name("dt_bias"), channels.size)
        self.norm = Parameter(build.name("o_norm.weight"), head_dim)
        self._widths = [3 * channels.taken, head_dim, head_dim, len(heads)]
        self._output_size, self._eps = channels.taken, eps

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        channels, heads = self._channels, self._heads
        if self.conv1d.name in weights:  # joined, as transformers has them
            taps = list(self.conv1d.read(weights).chunk(3))
        else:
            shape = (channels.size, 1, CONV_KERNEL_SIZE)
            taps = [weights.read(name, shape) for name in self._conv_names]
        own = torch.cat([one[channels.within_whole, 0] for one in taps])
        self.conv1d.fill(own.T.float().contiguous())
        self.norm.fill(self.norm.read(weights).float())
        rates = fill_float32(self.a_log, weights, range(1), exp=True).flatten()
        self._kernel_args = DeltaRuleWeights(
            self.conv1d.data,
            rates[heads.start : heads.stop],
            fill_float32(self.dt_bias, weights, channels.part),
            *(self.norm.data, self._eps, "sigmoid"),
        )

    def project(self, x: Normed, lora_slots: Tensor | None) -> Sequence[Tensor]:
        qkv, low_dt, low_gates, beta = self.in_proj.split(x, lora_slots, self._widths)
        dt = self.f_b_proj(Normed(low_dt.contiguous()), lora_slots)
        gates = self.g_b_proj(Normed(low_gates.contiguous()), lora_slots)
        joined = torch.cat([qkv, gates, beta, dt], 1)
        return joined.tensor_split([4 * self._output_size], 1)


def _by_key_head(key_heads: int, projections: list[Split]) -> Split:
    """Takes one projection after another from a matrix that has each key head's rows together."""
    widths = [split.size // key_heads for split in projections]
    stride, rows = sum(widths), list[int]()
    for index, (split, width) in enumerate(zip(projections, widths, strict=True)):
        start = sum(widths[:index])
        rows += [at // width * stride + start + at % width for at in split.part]
    part = range(min(rows) // stride * stride, (max(rows) // stride + 1) * stride)
    return Split(key_heads * stride, part, [row - part.start for row in rows])
