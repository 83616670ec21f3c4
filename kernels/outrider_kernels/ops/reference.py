"""The ops in plain PyTorch: the definition, and what runs where we have no kernels."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.quantized import QuantizedWeight

Weight = Tensor | QuantizedWeight
GateActivation = Literal["silu", "gelu_tanh", "sigmoid"]


class RMSNormWeights(NamedTuple):
    weight: Tensor  # [width]
    eps: float


class QKNorm(NamedTuple):
    """An RMS norm of each query head and each key head."""

    query_weight: Tensor  # [head_dim]
    key_weight: Tensor  # [head_dim]
    eps: float


class TopKRouting(NamedTuple):
    """A token goes to its `top_k` best experts, with its softmax over all, or over those."""

    top_k: int
    renormalize: bool


def pack(weight: Weight, *, gated: bool = False) -> Weight:
    """[outputs, inputs], in the form that the other ops take. `gated` is as `linear` will be."""
    return weight


def embed(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids, weight)


def linear(
    x: Tensor, norm: RMSNormWeights | None, weight: Weight, bias: Tensor | None, *, gated: bool
) -> Tensor:
    """[tokens, inputs] by `weight`, [outputs, inputs]; if `gated`, through `silu_and_mul`."""
    y = _linear(x if norm is None else rms_norm(x, norm), weight, bias)
    return silu_and_mul(y) if gated else y


def linear_add(
    residual: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, scale: float
) -> Tensor:
    """Add `scale` times the product to `residual`, in place."""
    return residual.add_(_linear(x, weight, bias), alpha=scale)


def logits(x: Tensor, norm: RMSNormWeights | None, weight: Weight) -> Tensor:
    """A product that may come in float32, whatever the type of its inputs."""
    return linear(x, norm, weight, None, gated=False)


def rms_norm(x: Tensor, norm: RMSNormWeights) -> Tensor:
    return _rms_norm(x, *norm).to(x.dtype)


def rms_norm_add(residual: Tensor, x: Tensor, norm: RMSNormWeights) -> Tensor:
    """In place."""
    return residual.add_(rms_norm(x, norm))


def act_and_mul(gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor:
    """Both are [tokens, width], and their rows may lie apart."""
    if activation == "gelu_tanh":
        return gelu(gates, tanh_approx=True) * values
    return (functional.silu(gates) if activation == "silu" else gates.sigmoid()) * values


def silu_and_mul(gate_up: Tensor) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]."""
    gates, values = gate_up.chunk(2, dim=-1)
    return act_and_mul(gates, values, "silu")


def gelu(x: Tensor, *, tanh_approx: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if tanh_approx else "none")


def pack_experts(weights: Iterable[Weight], count: int, *, gated: bool = False) -> Weight:
    """As `pack`, for `count` matrices of one layout that are read one at a time."""
    for index, weight in enumerate(weights):
        tensors = weight.tensors if isinstance(weight, QuantizedWeight) else {"": weight}
        if index == 0:
            stacks = {name: one.new_empty(count, *one.shape) for name, one in tensors.items()}
        for name, one in tensors.items():
            stacks[name][index] = one
    return weight.with_tensors(stacks) if isinstance(weight, QuantizedWeight) else stacks[""]


def fused_moe(
    onto: Tensor,
    x: Tensor,
    norm: RMSNormWeights,
    scores: Tensor,
    routing: TopKRouting,
    up: Weight,
    down: Weight,
) -> Tensor:
    """Add each token's mixture of SwiGLU experts to `onto`, in place; that may be `x`.

    scores: [tokens, experts], as `logits` gives them. A token of padding may have NaN.
    """
    shares, experts = scores.float().softmax(-1).topk(routing.top_k)
    if routing.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    x, mixed = rms_norm(x, norm), onto.float()
    for expert in experts.unique().tolist():
        tokens, places = torch.where(experts == expert)
        y = _linear(silu_and_mul(_linear(x[tokens], up[expert])), down[expert])
        mixed.index_add_(0, tokens, y * shares[tokens, places, None])
    return onto.copy_(mixed)


def cache_shape(pages: int, page_tokens: int, kv_heads: int, head_dim: int) -> tuple[int, ...]:
    """Keys then values, by page. The order within a page is the device's own affair."""
    return (2, pages, page_tokens, kv_heads, head_dim)


def rope_and_cache(
    qkv: Tensor, cache: Tensor, slots: Tensor, cos_sin: Tensor | None, norm: QKNorm | None
) -> Tensor:
    """Norm and rotate queries and keys, write keys and values to `cache`, and return the queries.

    qkv: [tokens, query_heads + 2 * kv_heads, head_dim], which may be overwritten.
    cache: of `cache_shape`. If it is FP8, what is too large for it becomes its largest number.
    slots: [tokens], each page * page_tokens + offset.
    cos_sin: [tokens, head_dim] in float32, the cosines then the sines.
    """
    kv_heads = cache.shape[3]
    query_heads = qkv.shape[1] - 2 * kv_heads
    qk, values = qkv[:, :-kv_heads], qkv[:, -kv_heads:]
    if norm is not None:
        queries = _rms_norm(qk[:, :query_heads], norm.query_weight, norm.eps)
        keys = _rms_norm(qk[:, query_heads:], norm.key_weight, norm.eps)
        qk = torch.cat([queries, keys], dim=1)
    if cos_sin is not None:
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        low, high = qk.float().chunk(2, dim=-1)
        qk = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
    qk = qk.to(qkv.dtype)
    for half, new in zip(cache.flatten(1, 2), (qk[:, query_heads:], values), strict=True):
        if cache.itemsize == 1:
            largest = torch.finfo(cache.dtype).max
            new = new.clamp(-largest, largest).to(cache.dtype)
        half[slots] = new
    return qk[:, :query_heads]


def _linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    plain = weight.dequantized().to(x.dtype) if isinstance(weight, QuantizedWeight) else weight
    return functional.linear(x, plain, bias)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
