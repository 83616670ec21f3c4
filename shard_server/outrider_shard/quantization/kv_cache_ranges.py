"""How large a layer's queries, keys and values can be, measured from its weights as it loads.

Its input is normed, so its length is the same for every text and image, and only its direction
varies. Random directions therefore give each channel's mean and spread, and those give a limit
that no input can pass. This needs no sample text, and no other layer or rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.ops import QKNorm

_DIRECTIONS = 128  # they give a spread to about 6%
_MARGIN = 1.5  # for that error, and for the RoPE scalings that lengthen a key


class ChannelRanges(NamedTuple):
    """Each is [heads, head_dim], in float32."""

    mean: Tensor
    spread: Tensor  # the standard deviation
    reach: Tensor  # no input moves a channel further from its mean

    @property
    def power(self) -> Tensor:
        return self.mean.square() + self.spread.square()


class AttentionRanges(NamedTuple):
    """Of the keys and values that a layer caches, at any position, and of its queries."""

    queries: ChannelRanges
    keys: ChannelRanges
    values: ChannelRanges


def measure_ranges(
    project: Callable[[Tensor], Tensor],
    hidden_size: int,
    attention_spec: AttentionSpec,
    norm: QKNorm | None,
) -> AttentionRanges:
    """`project` takes hidden states through the layer's norm to its queries, keys and values."""
    seeded = torch.Generator().manual_seed(0)
    directions = torch.randn(_DIRECTIONS, hidden_size, generator=seeded)
    hidden = torch.cat([directions, -directions]).to(attention_spec.device, attention_spec.dtype)
    projected = project(hidden).float().view(len(hidden), -1, attention_spec.head_dim)
    heads = [attention_spec.query_heads, attention_spec.kv_heads, attention_spec.kv_heads]
    if projected.shape[1] < sum(heads):  # the keys are the values too
        projected = torch.cat([projected, projected[:, heads[0] :]], 1)
    # With each direction's opposite among them, the mean is the bias.
    spreads, means = (one.split(heads) for one in torch.std_mean(projected, 0, correction=0))
    queries, keys, values = (
        ChannelRanges(mean, spread, spread * (_MARGIN * hidden_size**0.5))
        for mean, spread in zip(means, spreads, strict=True)
    )
    if norm is not None:
        queries, keys = _normed(queries, norm.query_weight), _normed(keys, norm.key_weight)
        if norm.norms_values:
            values = _normed(values, torch.ones_like(norm.key_weight))
    return AttentionRanges(_rotated(queries), _rotated(keys), values)


def sampled_ranges(qkv: Tensor, hidden_size: int, attention_spec: AttentionSpec) -> AttentionRanges:
    """From a sample of [tokens, heads, head_dim], after RoPE. Its `reach` is an estimate."""
    heads = [attention_spec.query_heads, attention_spec.kv_heads, attention_spec.kv_heads]

    def ranges(sample: Tensor, *, is_rotated: bool) -> ChannelRanges:
        mean = torch.zeros_like(sample[0]) if is_rotated else sample.mean(0)
        spread = (sample - mean).square().mean(0).sqrt()
        return ChannelRanges(mean, spread, spread * (_MARGIN * hidden_size**0.5))

    queries, keys, values = qkv.float().split(heads, 1)
    rotated = (ranges(part, is_rotated=True) for part in (queries, keys))
    return AttentionRanges(next(rotated), next(rotated), ranges(values, is_rotated=False))


def _normed(channels: ChannelRanges, gains: Tensor) -> ChannelRanges:
    gains = gains.float().abs().expand_as(channels.mean)
    shares = channels.power / channels.power.mean(1, keepdim=True).clamp(min=1e-30)
    reach = gains * (_MARGIN * gains.shape[1] ** 0.5)
    return ChannelRanges(torch.zeros_like(gains), gains * shares.sqrt(), reach)


def _rotated(channels: ChannelRanges) -> ChannelRanges:
    """RoPE turns each pair of channels, so either may get all of both, and none keeps a mean."""

    def pair_length(sizes: Tensor) -> Tensor:
        return torch.hypot(*sizes.chunk(2, 1)).repeat(1, 2)

    spread = pair_length(channels.power.sqrt()) / 2**0.5
    reach = pair_length(_MARGIN * channels.mean.abs() + channels.reach)
    return ChannelRanges(torch.zeros_like(spread), spread, reach)
