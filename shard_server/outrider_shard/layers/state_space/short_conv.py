"""LFM2's gated short convolution. Tensor parallelism splits its channels."""

from torch import Tensor

from outrider_kernels.state_space import StateSpaceSpec
from outrider_shard.layers.cache_spec import StateCacheSpec
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.state_space.mixer import CausalConv, StateSpaceMixer


class ShortConv(StateSpaceMixer):
    """C * conv(B * x), between two projections. Its state is the convolution's last inputs."""

    def __init__(self, build: BuildContext, size: int, *, conv_kernel: int, bias: bool) -> None:
        x = build.tp_split(size)
        super().__init__(build, StateCacheSpec(1, size, 0, 1), StateSpaceSpec.short_conv(x.taken))
        self.in_proj = ColumnParallelLinear(build, "in_proj", size, [("in_proj", x)] * 3, bias=bias)
        self.conv = CausalConv(build.at("conv"), [x], conv_kernel, bias=bias)
        self.out_proj = RowParallelLinear(build, "out_proj", x, size, bias=bias)

    def mix(self, x: Normed, ctx: ForwardContext, cache: Tensor) -> Tensor:
        projected = self.in_proj(x, ctx.lora_slots)
        out = projected.new_empty(len(projected), self._channels)
        for span, kernel in ctx.batch.kernels(self.cache_spec):
            kernel.short_conv(projected[span], self.conv.kernel_args, cache, out[span])
        return out
