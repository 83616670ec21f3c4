"""What every back end of the state-space layers offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.state_space.spec import (
    ConvWeights,
    GatedNorm,
    Mamba2Weights,
    ScanWeights,
    StateSpaceSpec,
)


class StateSpace(ABC):
    """Planned once a step and run once a layer. Each call advances its part of the cache's states.

    Slots and checkpoints work as in `linear_attention/reference.py`. Inputs are [tokens, size], of
    one dtype, and their rows may lie any distance apart. `out` is contiguous, and none of them.
    In a GPU's graph they also have other kernels' tokens, whose rows of `out` must not change.
    """

    def __init__(self, spec: StateSpaceSpec) -> None:
        self._spec = spec

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def mamba2(self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor) -> None:
        """All between the two projections. `projected` has z, x, B, C and dt, in that order."""
        spec, norm = self._spec, weights.norm
        gates, inputs, dt = projected.split([spec.channels, spec.conv_channels, spec.heads], 1)
        mixed = out.new_empty(len(out), spec.conv_channels)
        self.convolve(inputs, weights.conv, cache, mixed)
        x, b, c = mixed.split([spec.channels, *[spec.groups * spec.state_size] * 2], 1)
        self.scan(x, dt, b, c, None if norm else gates, weights.scan, cache, out)
        if norm:
            self._normalize(out, gates, norm)

    def short_conv(self, projected: Tensor, conv: ConvWeights, cache: Tensor, out: Tensor) -> None:
        """LFM2's C * conv(B * x). `projected` has B, C and x."""
        b, c, x = projected.chunk(3, 1)
        self.convolve(x, conv, cache, out, (b, c))

    @abstractmethod
    def convolve(
        self,
        x: Tensor,
        conv: ConvWeights,
        cache: Tensor,
        out: Tensor,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """silu(conv(x)), or gates[1] * conv(gates[0] * x). The gates' rows lie as those of `x`."""

    @abstractmethod
    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gates: Tensor | None,
        weights: ScanWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        """The selective scan. For each token and channel:

        dt = clamp(softplus(dt + dt_bias))
        state = exp(-decay_rates * dt) * state + dt * x * b
        out = (state @ c + skip * x) * silu(gates)
        """

    @abstractmethod
    def _normalize(self, y: Tensor, gates: Tensor, norm: GatedNorm) -> None:
        """In place."""
