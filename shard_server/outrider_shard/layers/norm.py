"""Norms. Each first adds a layer's output to the residual stream, and returns both."""

from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.context import Loader


class RMSNorm:
    def __init__(self, loader: Loader) -> None:
        self._weight = loader.read("weight", (loader.spec.hidden_size,))
        self._eps = loader.spec.norm_eps
        self._ops = loader.ops

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._ops.add_rms_norm(x, residual, self._weight, self._eps)


class LayerNorm:
    def __init__(self, loader: Loader) -> None:
        self._weight = loader.read("weight", (loader.spec.hidden_size,))
        self._bias = loader.read("bias", (loader.spec.hidden_size,))
        self._eps = loader.spec.norm_eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        x = x if residual is None else x + residual
        return functional.layer_norm(x, x.shape[1:], self._weight, self._bias, self._eps), x


def load_norm(loader: Loader, name: str) -> RMSNorm | LayerNorm:
    return (RMSNorm if loader.spec.norm == "rms" else LayerNorm)(loader.within(name))
