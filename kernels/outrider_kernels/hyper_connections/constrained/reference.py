"""Manifold-constrained hyper-connections in plain PyTorch: the reference, and the CPU's path."""

from typing import NamedTuple

import torch
from torch import Tensor


class ConstrainedWeights(NamedTuple):
    """A logit for each stream's input gate, then each one's output gate, then each pair's mix."""

    scales: Tensor  # [logits] in float32
    biases: Tensor  # [logits] in float32
    norm_eps: float
    eps: float
    sinkhorn_iterations: int


class StreamShares(NamedTuple):
    """What each new stream takes, in float32."""

    of_output: Tensor  # [tokens, streams]
    of_streams: Tensor  # [tokens, old streams, new streams]


class TorchConstrainedConnections:
    """It rounds to the streams' type only where the kernels store them."""

    def __init__(self, *, invariant: bool = False) -> None:
        self._invariant = invariant

    def collapse(
        self, streams: Tensor, projected: Tensor, weights: ConstrainedWeights
    ) -> tuple[Tensor, StreamShares]:
        """A block's input, [tokens, hidden], and the shares for `expand`.

        streams: [tokens, streams, hidden], contiguous.
        projected: [tokens, 2, logits], whose halves add up to the projection of the streams. They
            are not normed yet. The tokens may be strided.
        """
        if self._invariant and len(streams) > 1:  # PyTorch's rounding depends on a tensor's size
            pairs = zip(streams.split(1), projected.split(1), strict=True)
            inputs, each = zip(*(self.collapse(*pair, weights) for pair in pairs), strict=True)
            return torch.cat(inputs), StreamShares(*map(torch.cat, zip(*each, strict=True)))
        count, wide, eps = streams.shape[1], streams.float(), weights.eps
        norms = (wide.square().mean((1, 2)) + weights.norm_eps).rsqrt()[:, None]
        logits = projected.float().sum(1) * norms * weights.scales + weights.biases
        inward, outward, mix = logits.split([count, count, count * count], 1)
        mix = mix.unflatten(1, (count, count)).softmax(2) + eps
        mix /= mix.sum(1, keepdim=True) + eps
        for _ in range(weights.sinkhorn_iterations - 1):
            mix /= mix.sum(2, keepdim=True) + eps
            mix /= mix.sum(1, keepdim=True) + eps
        collapsed = ((inward.sigmoid() + eps)[..., None] * wide).sum(1)
        return collapsed.to(streams.dtype), StreamShares(2 * outward.sigmoid(), mix)

    def expand(self, streams: Tensor, output: Tensor, shares: StreamShares) -> Tensor:
        """New streams, from the old ones and the block's `output`, [tokens, hidden]."""
        mixed = shares.of_output[..., None] * output[:, None]
        for old in range(streams.shape[1]):  # a matrix product's rounding would depend on the batch
            mixed += shares.of_streams[:, old, :, None] * streams[:, old, None]
        return mixed.to(streams.dtype)
