"""The sizes and parameters of a state-space layer, and how its state lies in a cache slot."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.linear_attention.reference import CONV_KERNEL_SIZE, LOG_PERIOD

TILE_CHANNELS = 64  # the most of a head's channels that one GPU program takes
_CACHE_LINE_FLOATS = 32


class StateSpaceSpec(NamedTuple):
    """Each of `heads * head_dim` channels has a state of `state_size`. A group shares B and C.

    A slot has three parts, in float32:
    - the convolution's last inputs, [CONV_KERNEL_SIZE, conv_channels], each in the row of its
      position modulo that size. So a new input overwrites none that is still needed;
    - the states, [channels, state_size];
    - for Mamba2 on a GPU, the update log that `mamba2/state.py` describes.
    """

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_channels: int

    @classmethod
    def mamba2(cls, heads: int, head_dim: int, groups: int, state_size: int) -> "StateSpaceSpec":
        return cls(heads, head_dim, groups, state_size, heads * head_dim + 2 * groups * state_size)

    @classmethod
    def mamba(cls, channels: int, state_size: int) -> "StateSpaceSpec":
        return cls(channels, 1, 1, state_size, channels)

    @classmethod
    def short_conv(cls, channels: int) -> "StateSpaceSpec":
        return cls(channels, 1, 1, 0, channels)

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def is_mamba2(self) -> bool:
        return self.conv_channels > self.channels

    @property
    def input_size(self) -> int:
        """Of all that a layer gives its kernels, for each token."""
        if self.is_mamba2:
            return self.channels + self.conv_channels + self.heads
        return 4 * self.channels + 2 * self.state_size if self.state_size else 3 * self.channels

    @property
    def tiles(self) -> int:
        return self.heads * -(-self.head_dim // TILE_CHANNELS)

    @property
    def conv_floats(self) -> int:
        return CONV_KERNEL_SIZE * self.conv_channels

    def cache_shape(self, slots: int) -> tuple[int, ...]:
        """Slots may lie any distance apart."""
        entry = self.channels + self.groups * self.state_size
        log = (LOG_PERIOD - 1) * entry + LOG_PERIOD * self.tiles if self.is_mamba2 else 0
        floats = self.conv_floats + self.channels * self.state_size + log
        return slots, floats + -floats % _CACHE_LINE_FLOATS


class ConvWeights(NamedTuple):
    """A causal depthwise convolution, in float32."""

    taps: Tensor  # [CONV_KERNEL_SIZE, conv_channels]
    bias: Tensor  # [conv_channels]

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> "ConvWeights":
        """From a `Conv1d`'s [channels, 1, at most CONV_KERNEL_SIZE]."""
        assert weight.shape[2] <= CONV_KERNEL_SIZE
        taps = functional.pad(weight[:, 0].float(), (CONV_KERNEL_SIZE - weight.shape[2], 0)).T
        bias = torch.zeros_like(taps[0]) if bias is None else bias.float()
        return cls(taps.contiguous(), bias.contiguous())


class ScanWeights(NamedTuple):
    """The recurrence's parameters, in float32 and contiguous."""

    decay_rates: Tensor  # exp(A_log). Mamba2: [heads]. Mamba: [channels, state_size]
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads]: D
    dt_min: float = 0.0  # after the softplus
    dt_max: float = math.inf


class GatedNorm(NamedTuple):
    """Mamba2's RMS norm of y * silu(z), over each run of `group_size` channels."""

    weight: Tensor  # [channels], in float32
    group_size: int
    eps: float


class Mamba2Weights(NamedTuple):
    """One layer's parameters. Without a norm, the output is y * silu(z)."""

    conv: ConvWeights
    scan: ScanWeights
    norm: GatedNorm | None
