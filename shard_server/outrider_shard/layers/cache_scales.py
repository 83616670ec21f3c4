"""A checkpoint's scales for an FP8 cache, which keep large keys and values within its range."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.ops import HeadNorm
from outrider_shard.errors import StartupError
from outrider_shard.layers.context import Loader

# As compressed-tensors, ModelOpt and their older versions name them.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")


class CacheScales(NamedTuple):
    """Keys and values are divided by their scales, and queries and results multiplied by them.

    So no attention kernel needs to know.
    """

    before: Tensor  # [query heads + 2 * KV heads, 1], for the projections
    after: Tensor  # [query heads, 1], for the attended values
    head_norm: HeadNorm | None  # in place of the layer's own, which would undo `before`


def load_cache_scales(
    loader: Loader, kv_heads: range, query_heads: int, norm: HeadNorm | None
) -> CacheScales | None:
    keys, values = (_read(loader, letter)[kv_heads.start : kv_heads.stop] for letter in "kv")
    if norm is not None:
        keys = keys.max().expand_as(keys)  # all heads share their gains
    if (keys == 1).all() and (values == 1).all():
        return None
    group = query_heads // len(kv_heads)
    if norm is not None:
        norm = HeadNorm(norm.query_weight * keys[0], norm.key_weight / keys[0], norm.eps)
        keys = torch.ones_like(keys)
    before = torch.cat([keys.repeat_interleave(group), 1 / keys, 1 / values])
    return CacheScales(before[:, None], values.repeat_interleave(group)[:, None], norm)


def _read(loader: Loader, letter: str) -> Tensor:
    """For each KV head, in float32."""
    count, weights = loader.spec.kv_heads, loader.weights
    for name in (f"{loader.prefix}self_attn.{own.format(letter)}" for own in _NAMES):
        if name in weights:
            scales = weights.read_as_stored(name).float().flatten()
            if len(scales) not in (1, count) or not (scales.isfinite() & (scales > 0)).all():
                raise StartupError(f"{name} is not a positive scale, or one for each KV head")
            return scales.expand(count)
    return torch.ones(count, device=weights.device)
