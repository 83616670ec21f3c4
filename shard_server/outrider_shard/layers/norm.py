"""RMSNorm and LayerNorm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.ops import LayerNormWeights, RMSNormWeights
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.weights.readers import Weights


class Normed(NamedTuple):
    """The input of a linear layer, whose GEMM applies the `pending` norm itself.

    While a norm is pending, `x` is the residual stream, and changes when a layer adds to that.
    """

    x: Tensor
    pending: RMSNormWeights | None = None


class RMSNorm(Module):
    """Multiplies by `scale * (offset + weight)`. A call launches nothing: the next GEMM does it."""

    kernel_args: RMSNormWeights  # once loaded

    def __init__(
        self,
        build: BuildContext,
        size: int,
        eps: float,
        *,
        offset: float = 0,
        scale: float = 1,
        weight_name: str | None = "weight",
    ) -> None:
        """With no `weight_name`, the checkpoint has no weight for it, and that is 1."""
        self._gains = Parameter(build.name(weight_name or "weight"), size)
        self.weight = self._gains if weight_name else None
        self.size, self.eps = size, eps
        self._offset, self._scale, self._ops = offset, scale, build.ops
        self._order: Sequence[int] | None = None

    def reorder(self, order: Sequence[int]) -> None:
        """Before loading, for an input whose heads each have their channels in this order."""
        self._order = order

    def load_weights(self, weights: Weights) -> None:
        if self.weight:
            gains = self.weight.read(weights)
        else:
            gains = torch.ones(self.size, dtype=weights.dtype, device=weights.device)
        if self._order is not None:
            gains = gains.view(-1, len(self._order))[:, list(self._order)].flatten()
        self._gains.fill((gains + self._offset) * self._scale)
        self.kernel_args = RMSNormWeights(self._gains.data, self.eps)

    def __call__(self, x: Tensor) -> Normed:
        return Normed(x, self.kernel_args)

    def apply(self, x: Tensor) -> Tensor:
        """At once, for a result that does not go straight into a GEMM."""
        return self._ops.rms_norm(x, self.kernel_args)

    def add_to(
        self,
        residual: Tensor,
        *branches: Normed,
        scale: Tensor | None = None,
        then: Sequence["RMSNorm"] = (),
    ) -> list[Normed]:
        """As the norm after a block: residual = (residual + norm(sum(branches))) * scale.

        The same kernel applies each norm of `then` to the new residual, which it changes in place.
        """
        norms = [norm.kernel_args for norm in then]
        outputs = self._ops.rms_norm_add(residual, branches, self.kernel_args, scale, norms)
        return [Normed(x) for x in outputs]


class LayerNorm(Module):
    """It is applied at once, so its result may be used after the residual stream has changed."""

    def __init__(self, build: BuildContext, size: int, eps: float, *, bias: bool = True) -> None:
        self.weight = Parameter(build.name("weight"), size)
        self.bias = Parameter(build.name("bias"), size) if bias else None
        self._eps, self._ops = eps, build.ops

    def load_weights(self, weights: Weights) -> None:
        for parameter in filter(None, (self.weight, self.bias)):
            parameter.fill(parameter.read(weights))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Normed:
        """The norm of x + residual, as a new tensor."""
        norm = LayerNormWeights(self.weight.data, self.bias.data if self.bias else None, self._eps)
        return Normed(self._ops.layer_norm(x, norm, residual))


Norm = RMSNorm | LayerNorm
