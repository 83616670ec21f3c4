"""The first Mamba's mixer. Tensor parallelism splits its channels."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from outrider_kernels.state_space import ScanWeights, StateSpaceSpec
from outrider_shard.layers.cache_spec import StateCacheSpec
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Parameter, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.state_space.mixer import CausalConv, StateSpaceMixer, fill_float32
from outrider_shard.quantization.methods import OnlineQuantMethod, QuantMethod
from outrider_shard.weights.readers import Weights


class MambaMixer(StateSpaceMixer):
    """A projection to x and z, a convolution, projections of that to dt, B and C, and the scan."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        channels: int,
        state_size: int,
        dt_rank: int,
        conv_kernel: int,
        conv_bias: bool,
        bias: bool,
        make_norm: Callable[[BuildContext, int], RMSNorm] | None = None,
    ) -> None:
        """`make_norm` takes a size. It is for a model that norms dt, B and C."""
        check_positive(mamba_channels=channels, state_size=state_size, dt_rank=dt_rank)
        x = build.tp_split(channels)
        whole = StateCacheSpec(1, channels, state_size, 1)
        super().__init__(build, whole, StateSpaceSpec.mamba(x.taken, state_size))
        outputs = [("in_proj", x)] * 2
        self.in_proj = ColumnParallelLinear(build, "in_proj", hidden_size, outputs, bias=bias)
        self.conv1d = CausalConv(build.at("conv1d"), [x], conv_kernel, bias=conv_bias)
        self.out_proj = RowParallelLinear(build, "out_proj", x, hidden_size, bias=bias)
        if isinstance(build.quant_method, OnlineQuantMethod):  # these are small, and stay exact
            build = replace(build, quant_method=QuantMethod())
        self._sizes = [dt_rank, state_size, state_size]
        self.x_proj = RowParallelLinear(build, "x_proj", x, sum(self._sizes))
        self.dt_proj = ColumnParallelLinear(build, "dt_proj", dt_rank, [("dt_proj", x)])
        named = zip(("dt_layernorm", "b_layernorm", "c_layernorm"), self._sizes, strict=True)
        self.norms = [make_norm(build.at(name), size) for name, size in named] if make_norm else []
        self.a_log = Parameter(build.name("A_log"), channels, state_size)
        self.dt_bias = Parameter(build.name("dt_proj.bias"), channels)
        self.skip = Parameter(build.name("D"), channels)
        self._part, self._ops = x.part, build.ops

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self._scan = ScanWeights(
            fill_float32(self.a_log, weights, self._part, exp=True),
            fill_float32(self.dt_bias, weights, self._part),
            fill_float32(self.skip, weights, self._part),
        )

    def mix(self, x: Normed, ctx: ForwardContext, cache: Tensor) -> Tensor:
        inputs, z = self.in_proj(x, ctx.lora_slots).chunk(2, 1)
        kernels, convolved = ctx.batch.kernels(self.cache_spec), inputs.new_empty(inputs.shape)
        for span, kernel in kernels:
            kernel.convolve(inputs[span], self.conv1d.kernel_args, cache, convolved[span])
        dt, b, c = parts = self.x_proj(convolved, None, ctx.lora_slots).split(self._sizes, 1)
        if self.norms:
            pairs = zip(parts, self.norms, strict=True)
            dt, b, c = (self._ops.rms_norm(y.contiguous(), norm.kernel_args) for y, norm in pairs)
        dt, out = self.dt_proj(Normed(dt.contiguous()), ctx.lora_slots), z.new_empty(z.shape)
        for span, kernel in kernels:
            own = (one[span] for one in (convolved, dt, b, c, z))
            kernel.scan(*own, self._scan, cache, out[span])
        return out
