"""Norms, activations and RoPE in plain PyTorch: the reference, and the fallback."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

GateActivation = Literal["silu", "gelu", "gelu_tanh", "sigmoid"]
PlainActivation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class RMSNormWeights(NamedTuple):
    """The parameters of an RMSNorm, for the ops that fuse one in."""

    weight: Tensor  # [width]
    eps: float


class LayerNormWeights(NamedTuple):
    """The parameters of a LayerNorm."""

    weight: Tensor  # [width]
    bias: Tensor | None
    eps: float


Branch = tuple[Tensor, RMSNormWeights | None]  # a block's output, and any norm of its own


class QKNorm(NamedTuple):
    """The parameters of an RMSNorm over each query head and each key head."""

    query_weight: Tensor  # [head_dim]
    key_weight: Tensor  # [head_dim]
    eps: float
    norms_values: bool = False  # each value head too, without a weight


def rms_norm(x: Tensor, norm: RMSNormWeights) -> Tensor:
    return _rms_norm(x, *norm).to(x.dtype)


def layer_norm(x: Tensor, norm: LayerNormWeights, residual: Tensor | None = None) -> Tensor:
    """The norm of x + residual, as a new tensor. Both are [tokens, width] and contiguous."""
    return functional.layer_norm(x if residual is None else x + residual, x.shape[1:], *norm)


def rms_norm_add(
    residual: Tensor,
    branches: Sequence[Branch],
    norm: RMSNormWeights,
    scale: Tensor | None = None,
    next_norms: Sequence[RMSNormWeights] = (),
) -> list[Tensor]:
    """residual = (residual + rms_norm(sum of the branches)) * scale, in place.

    Returns the new residual under each of `next_norms`. There are at most two branches and three
    next norms. `scale` has one element.
    """
    x = sum(x.float() if own is None else _rms_norm(x, *own) for x, own in branches)
    total = residual + _rms_norm(cast(Tensor, x), *norm)
    residual.copy_(total if scale is None else total * scale)
    return [rms_norm(residual, one) for one in next_norms]


def act_and_mul(gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor:
    """activation(gates) * values. Both are [tokens, width], and their rows may be strided."""
    return activate(gates, activation) * values


def activate(x: Tensor, activation: GateActivation | PlainActivation) -> Tensor:
    if activation in ("gelu", "gelu_tanh"):
        return gelu(x, tanh_approx=activation == "gelu_tanh")
    if activation == "silu":
        return functional.silu(x)
    return x.relu() if activation == "relu" else x.sigmoid()


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]."""
    gates, values = gate_up.chunk(2, dim=-1)
    return act_and_mul(gates, values, "silu")


def gelu(x: Tensor, *, tanh_approx: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if tanh_approx else "none")


def cache_shape(pages: int, page_tokens: int, kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """Keys then values, by page. The layout within a page depends on the device."""
    return (2, pages, page_tokens, kv_heads, head_dim)


def rope(heads: Tensor, cos_sin: Tensor | None, norm: RMSNormWeights | None = None) -> Tensor:
    """Norm each head and rotate it, as `rope_and_cache` does to queries.

    heads: [tokens, heads, head_dim], which may be overwritten. Its tokens may be strided.
    """
    wide = heads.float() if norm is None else _rms_norm(heads, *norm)
    return (wide if cos_sin is None else _rotate(wide, cos_sin)).to(heads.dtype)


def rope_and_cache(
    qkv: Tensor,
    cache: Tensor,
    slots: Tensor,
    cos_sin: Tensor | None,
    norm: QKNorm | None,
    query_heads: int | None = None,
) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to `cache`, and return the queries.

    qkv: [tokens, query_heads + 2 * kv_heads, head_dim], which may be overwritten. Its tokens
        may be strided. With `query_heads` given, it may lack the values, which are then the
        keys before their norm and rotation; or the keys too, and then nothing is written.
    cache: of `cache_shape`. An FP8 cache saturates.
    slots: [tokens], each page * page_tokens + offset.
    cos_sin: [tokens, head_dim] in float32, the cosines then the sines.
    """
    kv_heads = cache.shape[3]
    query_heads = query_heads or qkv.shape[1] - 2 * kv_heads
    qk, values = qkv[:, : query_heads + kv_heads], qkv[:, -kv_heads:]
    if norm is not None:
        queries = _rms_norm(qk[:, :query_heads], norm.query_weight, norm.eps)
        keys = _rms_norm(qk[:, query_heads:], norm.key_weight, norm.eps)
        qk = torch.cat([queries, keys], dim=1)
        if norm.norms_values:
            values = _rms_norm(values, torch.ones_like(norm.key_weight), norm.eps).to(qkv.dtype)
    if cos_sin is not None:
        qk = _rotate(qk.float(), cos_sin)
    qk = qk.to(qkv.dtype)
    if qkv.shape[1] == query_heads:
        return qk
    for half, new in zip(cache.flatten(1, 2), (qk[:, query_heads:], values), strict=True):
        if cache.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            new = new.clamp(-largest, largest).to(cache.dtype)
        half[slots] = new
    return qk[:, :query_heads]


def _rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
