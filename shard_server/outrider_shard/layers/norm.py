"""Norms of the residual stream."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from outrider_kernels.ops import RMSNormWeights
from outrider_shard.layers.loading import Loader


class Normed(NamedTuple):
    """The input of a matrix product, which may fuse a norm that is still `pending`."""

    x: Tensor
    pending: RMSNormWeights | None


def read_gains(loader: Loader, name: str, width: int) -> Tensor:
    stored = loader.read(f"{name}.weight", (width,))
    return stored + 1 if loader.spec.norm == "rms_plus_one" else stored


def load_rms_norm(loader: Loader, name: str) -> RMSNormWeights:
    return RMSNormWeights(read_gains(loader, name, loader.spec.hidden_size), loader.spec.norm_eps)


def load_norm(loader: Loader, name: str) -> Callable[[Tensor], Normed]:
    norm = load_rms_norm(loader, name)
    if loader.spec.norm != "layer":
        return lambda x: Normed(x, norm)
    gains, eps = norm
    bias = loader.read(f"{name}.bias", (len(gains),))
    return lambda x: Normed(functional.layer_norm(x, x.shape[1:], gains, bias, eps), None)
