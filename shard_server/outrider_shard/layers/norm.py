"""Norms of the residual stream."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from outrider_kernels.ops import RmsNorm
from outrider_shard.layers.context import Loader


class Normed(NamedTuple):
    """The input of a matrix product, which may fuse a norm that is still `pending`."""

    x: Tensor
    pending: RmsNorm | None


class RMSNorm:
    def __init__(self, loader: Loader) -> None:
        weight = loader.read("weight", (loader.spec.hidden_size,))
        self._norm = RmsNorm(weight, loader.spec.norm_eps)

    def __call__(self, x: Tensor) -> Normed:
        return Normed(x, self._norm)


class LayerNorm:
    def __init__(self, loader: Loader) -> None:
        self._weight = loader.read("weight", (loader.spec.hidden_size,))
        self._bias = loader.read("bias", (loader.spec.hidden_size,))
        self._eps = loader.spec.norm_eps

    def __call__(self, x: Tensor) -> Normed:
        normed = functional.layer_norm(x, x.shape[1:], self._weight, self._bias, self._eps)
        return Normed(normed, None)


def load_norm(loader: Loader, name: str) -> RMSNorm | LayerNorm:
    return (RMSNorm if loader.spec.norm == "rms" else LayerNorm)(loader.within(name))
