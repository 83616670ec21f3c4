"""The scales that fit a layer's keys and values into an FP8 cache, and whether they fit at all."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.ops import QKNorm
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.kv_cache_ranges import AttentionRanges, ChannelRanges
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split

# As compressed-tensors, ModelOpt and their older versions name them.
_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_proj.output_scale", "kv_scale")
_LEAST_SPREAD = 0.5  # once scaled; e4m3 begins to lose bits at a 32nd of it
_ROUNDING_IN_EPS = 0.21  # the root mean square of a float's relative rounding error
_MAX_VALUE_BIAS = 4  # in spreads; e4m3 then rounds by a tenth of a spread
MAX_SCORE_ERROR = 0.25  # in nats


class KVCacheScales(NamedTuple):
    """Keys and values are divided by their scales, and queries and results multiplied by them.

    A large mean is taken off the values, and added to the results, whose weights sum to 1.
    So no attention kernel needs to know. With sinks they sum to less, and the mean stays.
    """

    before: Tensor  # [query heads + 2 * KV heads, head_dim], for the projections
    after: Tensor  # [query heads, head_dim], for the attended values
    shifts: tuple[Tensor, Tensor] | None  # of the same shapes, added after each of the two
    head_norm: QKNorm | None  # in place of the layer's own, which would undo `before`
    key_scales: Tensor | None = None  # [head_dim]: by which `head_norm` divides the keys

    def apply(self, qkv: Tensor) -> Tensor:
        """In place."""
        if self.shifts is None:
            return qkv.mul_(self.before)
        return torch.addcmul(self.shifts[0], qkv, self.before, out=qkv)

    def undo(self, attended: Tensor) -> Tensor:
        """In place."""
        if self.shifts is None:
            return attended.mul_(self.after)
        return torch.addcmul(self.shifts[1], attended, self.after, out=attended)


def score_error(ranges: AttentionRanges, attention_scale: float, fp8: torch.dtype) -> float:
    """How far rounding the keys typically moves a score of the worst head, whatever the scales.

    A large bias makes it large: the few bits then go to the bias, and not to what tells one
    key from another. RoPE turns the bias, so it cannot be taken off as that of the values is.
    """
    keys = ranges.keys.power
    products = ranges.queries.power.unflatten(0, (len(keys), -1)) * keys[:, None]
    largest = products.sum(-1).max().sqrt()
    return float(largest * attention_scale * _ROUNDING_IN_EPS * torch.finfo(fp8).eps)


def has_large_value_bias(ranges: AttentionRanges) -> bool:
    """Whether the values' mean, left in the cache, would take the bits that tell them apart."""
    mean, spread, _ = ranges.values
    return bool(mean.norm() > _MAX_VALUE_BIAS * spread.norm())


def fp8_cache_obstacle(ranges: AttentionRanges, spec: AttentionSpec) -> str | None:
    """Why a layer should keep its cache in the model's type, if it should."""
    assert spec.fp8_cache is not None
    if not (error := score_error(ranges, spec.scale, spec.fp8_cache)) <= MAX_SCORE_ERROR:
        return f"FP8 would move its attention scores by about {error:.2g}"
    if spec.has_sinks and has_large_value_bias(ranges):
        return "its values have a large bias, which its sinks keep in the cache"
    return None


def load_kv_cache_scales(
    weights: Weights | None,
    prefix: str,
    kv_heads: Split,
    ranges: AttentionRanges,
    norm: QKNorm | None,
    fp8: torch.dtype,
    replaced: KVCacheScales | None,
    *,
    has_sinks: bool,
) -> KVCacheScales | None:
    """The checkpoint's, or else some that fit the `ranges`. None if the layer needs none.

    They have every tensor that the `replaced` ones have, even if it changes nothing.
    """
    largest, shape = torch.finfo(fp8).max, ranges.keys.mean.shape
    keys, values = (
        None if weights is None else _read(weights, prefix, letter, kv_heads, shape[1])
        for letter in "kv"
    )
    means = torch.zeros_like(ranges.values.mean)
    if keys is None:
        keys = _fitting(ranges.keys, largest)
    if norm is not None and norm.norms_values:  # the norm would undo any scale, and they need none
        values = torch.ones_like(means)
    elif values is None:
        mean, spread, _ = ranges.values
        if not has_sinks:
            means = mean * (mean.abs() > 2 * spread)
        values = _fitting(ranges.values._replace(mean=mean - means), largest)
    if not replaced and (keys == 1).all() and (values == 1).all() and not means.any():
        return None
    shared = None
    if norm is not None:
        shared = keys.amax(0)  # all heads share their gains
        of_query, of_key = norm.query_weight, norm.key_weight
        scaled = (of_query * shared).to(of_query), (of_key / shared).to(of_key)
        norm = QKNorm(*scaled, norm.eps, norm.norms_values)
        keys = torch.ones_like(keys)

    def by_query_head(by_kv_head: Tensor) -> Tensor:
        return by_kv_head.repeat_interleave(len(ranges.queries.mean) // shape[0], 0)

    before = torch.cat([by_query_head(keys), 1 / keys, 1 / values])
    shifts = None
    if means.any() or (replaced and replaced.shifts):
        unshifted = torch.zeros_like(before[: -len(means)])
        shifts = torch.cat([unshifted, -means / values]), by_query_head(means)
    return KVCacheScales(before, by_query_head(values), shifts, norm, shared)


def _fitting(channels: ChannelRanges, largest: float) -> Tensor:
    """For each channel, the power of two nearest to 1 that neither clips it nor flushes it to zero.

    Powers of two round nothing, so another device or split that finds others caches the same bits
    of all but the smallest numbers.
    """
    # An adapter may put to use a channel that the base leaves nearly empty.
    spread = torch.maximum(channels.spread, channels.spread.median(1, keepdim=True).values / 8)
    keeps_bits = (spread / _LEAST_SPREAD).log2().floor().nan_to_num(neginf=0).clamp(max=0)
    never_clips = ((channels.mean.abs() + channels.reach) / largest).log2().ceil()
    return torch.maximum(keeps_bits, never_clips).exp2()


def _read(weights: Weights, prefix: str, letter: str, kv_heads: Split, dim: int) -> Tensor | None:
    """[KV heads, head_dim], in float32. Scales of 1 are what a tool writes that measured none."""
    count = kv_heads.size
    for name in (f"{prefix}.{pattern.format(letter)}" for pattern in _NAMES):
        if name in weights:
            scales = weights.read_as_stored(name).float().flatten()
            if len(scales) not in (1, count) or not (scales.isfinite() & (scales > 0)).all():
                raise StartupError(f"{name} is not a positive scale, or one for each KV head")
            by_channel = scales[:, None].expand(count, dim)
            return None if (scales == 1).all() else by_channel[kv_heads.within_whole]
    return None
