"""RMSNorm and LayerNorm."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from outrider_kernels.ops import RMSNormWeights
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.weights.readers import Weights


class Normed(NamedTuple):
    """The input of a linear layer, whose GEMM applies the `pending` norm itself.

    While a norm is pending, `x` is the residual stream, and changes when a layer adds to that.
    """

    x: Tensor
    pending: RMSNormWeights | None = None


class RMSNorm(Module):
    """Multiplies by `offset + weight`. Calling it launches nothing: the next GEMM fuses it."""

    kernel_args: RMSNormWeights  # once loaded

    def __init__(self, build: BuildContext, size: int, eps: float, *, offset: float = 0) -> None:
        self.weight = Parameter(build.name("weight"), size)
        self.eps = eps
        self._offset = offset
        self._order: Sequence[int] | None = None

    def reorder(self, order: Sequence[int]) -> None:
        """Before loading, for an input whose heads each have their channels in this order."""
        self._order = order

    def load_weights(self, weights: Weights) -> None:
        gains = self.weight.read(weights)
        if self._order is not None:
            gains = gains.view(-1, len(self._order))[:, list(self._order)].flatten()
        self.weight.fill(gains + self._offset if self._offset else gains)
        self.kernel_args = RMSNormWeights(self.weight.data, self.eps)

    def __call__(self, x: Tensor) -> Normed:
        return Normed(x, self.kernel_args)


class LayerNorm(Module):
    """It is applied at once, so its result may be used after the residual stream has changed."""

    def __init__(self, build: BuildContext, size: int, eps: float, *, bias: bool = True) -> None:
        self.weight = Parameter(build.name("weight"), size)
        self.bias = Parameter(build.name("bias"), size) if bias else None
        self._eps = eps

    def load_weights(self, weights: Weights) -> None:
        for parameter in filter(None, (self.weight, self.bias)):
            parameter.fill(parameter.read(weights))

    def __call__(self, x: Tensor) -> Normed:
        bias = self.bias.data if self.bias else None
        return Normed(functional.layer_norm(x, x.shape[1:], self.weight.data, bias, self._eps))


Norm = RMSNorm | LayerNorm
