"""Hyper-connections in plain PyTorch: the reference, and the CPU's path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Streams(NamedTuple):
    """The residual streams. The last block's output waits beside them, for the next op to add."""

    values: Tensor  # [tokens, streams, hidden]
    output: Tensor | None = None  # [tokens, hidden]
    gates: Tensor | None = None  # [tokens, streams] in float32: each stream's share of `output`


class MixWeights(NamedTuple):
    """One hyper-connection's parameters."""

    norm: Tensor  # [streams, hidden] in float32
    down: Tensor  # [rank + streams, streams * hidden]; the last rows give the output's gates
    up: Tensor  # [streams * hidden, rank]
    eps: float


class TorchHyperConnections:
    """It rounds the streams to their type only where the kernels store them."""

    def __init__(self, *, invariant: bool = False) -> None:
        self._invariant = invariant

    def inject(self, streams: Streams) -> Tensor:
        """The streams with the output added. Like `mix`, it may overwrite the old ones."""
        values, output, gates = streams
        if output is None or gates is None:
            return values
        return (values + gates[:, :, None] * output[:, None]).to(values.dtype)

    def mix(self, streams: Streams, weights: MixWeights) -> tuple[Tensor, Streams]:
        """A block's input, [tokens, hidden], and streams with zeros for its output to add to."""
        values = self.inject(streams)
        if self._invariant and len(values) > 1:  # PyTorch's rounding depends on a tensor's size
            by_token = (self.mix(Streams(one), weights) for one in values.split(1))
            inputs, each = zip(*by_token, strict=True)
            return torch.cat(inputs), Streams(*map(torch.cat, zip(*each, strict=True)))
        _, count, hidden = values.shape
        normed = torch.rms_norm(values.float(), [hidden], None, weights.eps) * weights.norm
        projected = functional.linear(normed.flatten(1).to(values.dtype), weights.down)
        low, gates = (projected.float() / count).split([len(weights.down) - count, count], 1)
        shares = functional.linear(functional.silu(low).to(values.dtype), weights.up).float()
        mixed = (shares.sigmoid().view_as(normed) * normed).mean(1).to(values.dtype)
        return mixed, Streams(values, torch.zeros_like(mixed), 2 * gates.sigmoid())
