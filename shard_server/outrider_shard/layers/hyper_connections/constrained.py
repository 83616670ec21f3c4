"""A manifold-constrained hyper-connection (mHC), in place of a block's residual add."""

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.hyper_connections.constrained import (
    ConstrainedWeights,
    StreamShares,
    constrained_ops_for,
)
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.weights.readers import Weights

_ROW_STEP = 16  # cuBLAS is slow on results that are not aligned


class ConstrainedHyperConnection(Module):
    """Collapses the streams into a block's input, and expands its output into them again.

    Every rank has all of it. The projection is stored in float32, so it is kept as two matrices of
    the model's type: its rounded values, and what they lack.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        streams: int,
        norm_eps: float,
        eps: float,
        sinkhorn_iterations: int,
        is_head: bool = False,
    ) -> None:
        """The head, which follows the last block, only collapses."""
        check_positive(hc_mult=streams)
        self._sizes = [streams] if is_head else [streams, streams, streams**2]
        prefix, rows = "hc_" if is_head else "", sum(self._sizes)
        self.fn = Parameter(build.name(f"{prefix}fn"), rows, streams * hidden_size)
        self.base = Parameter(build.name(f"{prefix}base"), rows)
        self.scale = Parameter(build.name(f"{prefix}scale"), len(self._sizes))
        self._logit_count = (2 + streams) * streams
        self._settings = norm_eps, eps, max(sinkhorn_iterations, 1)
        self._gemms, self._dtype = build.ops, build.dtype
        self._ops = constrained_ops_for(build.device, invariant=build.invariant)

    def load_weights(self, weights: Weights) -> None:
        matrix = _padded(self.fn.read_exact(weights), self._logit_count)
        rounded = matrix.to(self._dtype)
        halves = torch.cat([rounded, (matrix - rounded).to(self._dtype)])
        self.fn.fill(self._gemms.pack(_padded(halves, len(halves) + -len(halves) % _ROW_STEP)))
        pairs = zip(self.scale.read_exact(weights), self._sizes, strict=True)
        scales = torch.cat([scale.expand(size) for scale, size in pairs])
        self.scale.fill(_padded(scales, self._logit_count))
        self.base.fill(_padded(self.base.read_exact(weights), self._logit_count))
        self._kernel_args = ConstrainedWeights(self.scale.data, self.base.data, *self._settings)

    def collapse(self, streams: Tensor) -> tuple[Tensor, StreamShares]:
        """From [tokens, streams, hidden_size] to the block's input, before its norm."""
        projected = self._gemms.logits(streams.flatten(1), None, self.fn.data)
        halves = projected[:, : 2 * self._logit_count].unflatten(1, (2, -1))
        return self._ops.collapse(streams, halves, self._kernel_args)

    def expand(self, streams: Tensor, output: Tensor, shares: StreamShares) -> Tensor:
        """The new streams."""
        return self._ops.expand(streams, output, shares)


def _padded(x: Tensor, rows: int) -> Tensor:
    return functional.pad(x, (0, 0) * (x.ndim - 1) + (0, rows - len(x)))
