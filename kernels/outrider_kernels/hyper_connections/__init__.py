"""Hyper-connections: several residual streams, mixed into each block's input by learned gates."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.hyper_connections.reference import MixWeights, Streams, TorchHyperConnections

__all__ = ["HyperConnectionOps", "MixWeights", "Streams", "hyper_connection_ops_for"]


class HyperConnectionOps(Protocol):
    """One device's implementation. `reference.py` documents it."""

    def inject(self, streams: Streams) -> Tensor: ...

    def mix(self, streams: Streams, weights: MixWeights) -> tuple[Tensor, Streams]: ...


def hyper_connection_ops_for(
    device: torch.device, fast_paths: FastPaths, *, invariant: bool = False
) -> HyperConnectionOps:
    if device.type != "cuda":
        return TorchHyperConnections(invariant=invariant)
    from outrider_kernels.hyper_connections.fused import FusedHyperConnections

    return FusedHyperConnections(fast_paths, invariant=invariant)
