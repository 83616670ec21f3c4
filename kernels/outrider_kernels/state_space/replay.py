"""Verifies drafts in state-space layers, as `linear_attention/replay.py` describes."""

from torch import Tensor

from outrider_kernels.linear_attention.replay import Replay
from outrider_kernels.state_space.spec import ConvWeights, Mamba2Weights, ScanWeights


class ReplayedStateSpace(Replay):
    """It has the methods that layers call on a `StateSpace`."""

    def mamba2(self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor) -> None:
        self._verify(
            lambda kernel, x, *rest: kernel.mamba2(*x, weights, *rest), (projected,), cache, out
        )

    def short_conv(self, projected: Tensor, conv: ConvWeights, cache: Tensor, out: Tensor) -> None:
        self._verify(
            lambda kernel, x, *rest: kernel.short_conv(*x, conv, *rest), (projected,), cache, out
        )

    def convolve(self, x: Tensor, conv: ConvWeights, cache: Tensor, out: Tensor) -> None:
        self._verify(lambda kernel, x, *rest: kernel.convolve(*x, conv, *rest), (x,), cache, out)

    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gates: Tensor,
        weights: ScanWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        self._verify(
            lambda kernel, inputs, *rest: kernel.scan(*inputs, weights, *rest),
            (x, dt, b, c, gates),
            cache,
            out,
        )
