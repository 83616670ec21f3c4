"""What the state-space mixers share: a cache of states, a convolution and the last projection."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from outrider_kernels.state_space import CONV_KERNEL_SIZE, ConvWeights, StateSpaceSpec
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import LayerCache, StateCacheSpec
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


class StateSpaceMixer(Module, ABC):
    """From its input norm to the residual add."""

    out_proj: RowParallelLinear

    def __init__(self, build: BuildContext, whole: StateCacheSpec, local: StateSpaceSpec) -> None:
        self.cache_spec = whole
        self.cache = LayerCache(whole, local, local.cache_shape, torch.float32, build.device)
        self._channels = local.channels

    @abstractmethod
    def mix(self, x: Normed, ctx: ForwardContext, cache: Tensor) -> Tensor:
        """The input of `out_proj` for every token. It advances the states in `cache`."""

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor) -> Tensor:
        """residual + mixer(x), in place. The last one gives only the wanted rows."""
        mixed = ctx.prune(self.mix(x, ctx, ctx.cache))
        return self.out_proj(mixed, ctx.prune(residual), ctx.lora_slots)


class CausalConv(Module):
    """The weights of a short depthwise convolution over the channels of `parts`, side by side."""

    kernel_args: ConvWeights  # once loaded

    def __init__(
        self, build: BuildContext, parts: Sequence[Split], kernel_size: int, *, bias: bool
    ) -> None:
        check_positive(conv_kernel=kernel_size)
        if kernel_size > CONV_KERNEL_SIZE:
            raise UnsupportedError(f"config.json has a convolution over {kernel_size} tokens")
        channels = sum(part.size for part in parts)
        self.weight = Parameter(build.name("weight"), channels, 1, kernel_size)
        self.bias = Parameter(build.name("bias"), channels) if bias else None
        self._parts = parts

    def load_weights(self, weights: Weights) -> None:
        def own(parameter: Parameter) -> Tensor:
            stored = parameter.read(weights).split([part.size for part in self._parts])
            pairs = zip(stored, self._parts, strict=True)
            return torch.cat([one[part.within_whole] for one, part in pairs])

        self.weight.fill(ConvWeights.of(own(self.weight), own(self.bias) if self.bias else None))
        self.kernel_args = self.weight.data


def fill_float32(
    parameter: Parameter, weights: Weights, part: range, *, exp: bool = False
) -> Tensor:
    """Loads `part` of a recurrence's parameter, which is not rounded to the model's type."""
    values = parameter.read_exact(weights)[part.start : part.stop]
    parameter.fill(values.exp() if exp else values.clone())
    filled: Tensor = parameter.data
    return filled
