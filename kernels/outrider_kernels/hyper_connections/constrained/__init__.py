"""Manifold-constrained hyper-connections (mHC): a doubly stochastic matrix mixes the streams."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.hyper_connections.constrained.reference import (
    ConstrainedWeights,
    StreamShares,
    TorchConstrainedConnections,
)

__all__ = ["ConstrainedOps", "ConstrainedWeights", "StreamShares", "constrained_ops_for"]


class ConstrainedOps(Protocol):
    """One device's implementation. `reference.py` documents it."""

    def collapse(
        self, streams: Tensor, projected: Tensor, weights: ConstrainedWeights
    ) -> tuple[Tensor, StreamShares]: ...

    def expand(self, streams: Tensor, output: Tensor, shares: StreamShares) -> Tensor: ...


def constrained_ops_for(device: torch.device, *, invariant: bool = False) -> ConstrainedOps:
    if device.type != "cuda":
        return TorchConstrainedConnections(invariant=invariant)
    from outrider_kernels.hyper_connections.constrained.fused import FusedConstrainedConnections

    return FusedConstrainedConnections()
