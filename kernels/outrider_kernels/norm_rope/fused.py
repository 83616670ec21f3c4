"""RMSNorm, activations and RoPE in Triton, one kernel each. Inputs must be contiguous."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.norm_rope.reference import GateActivation, QKNorm, RMSNormWeights

_GELU_SCALE = tl.constexpr(math.sqrt(8 / math.pi))  # (1 + tanh(u)) / 2 is the sigmoid of 2u


def rms_norm(x: Tensor, norm: RMSNormWeights, *, pdl: bool = False) -> Tensor:
    """Here the rows may be strided."""
    out = x.new_empty(x.shape)
    _rms_norm[(len(x),)](x, *norm, out, x.stride(0), **row_options(x.shape[1], pdl))
    return out


def row_options(width: int, pdl: bool) -> dict[str, int]:
    """For a kernel whose programs each hold one row."""
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    return {"WIDTH": width, "BLOCK": block, "num_warps": warps, **launch_options(pdl)}


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    y = normed(tl.load(x_ptr + row * STRIDE + columns, inside, 0.0), weight, eps, WIDTH)
    tl.store(out_ptr + row * WIDTH + columns, y, inside)


@triton.jit
def normed(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight


def silu_and_mul(gate_up: Tensor, *, pdl: bool = False) -> Tensor:
    gates, values = gate_up.chunk(2, dim=1)
    return act_and_mul(gates, values, "silu", pdl=pdl)


def act_and_mul(
    gates: Tensor, values: Tensor, activation: GateActivation, *, pdl: bool = False
) -> Tensor:
    """Here the inputs' rows may be strided."""
    tokens, width = gates.shape
    out = gates.new_empty(tokens, width)
    block, strides = 1024, (gates.stride(0), values.stride(0))
    _act_and_mul[(tokens * triton.cdiv(width, block),)](
        gates, values, out, *strides, activation, width, block, **launch_options(pdl)
    )
    return out


@triton.jit
def _act_and_mul(
    gates_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gates_ptr + token * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    values = tl.load(values_ptr + token * VALUE_STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, activated(x, ACTIVATION) * values, inside)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        y = x * tl.sigmoid((x + 0.044715 * x * x * x) * _GELU_SCALE)
    elif ACTIVATION == "gelu":
        y = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    else:
        y = tl.sigmoid(x)
    return y


def rope(
    heads: Tensor, cos_sin: Tensor | None, norm: RMSNormWeights | None = None, *, pdl: bool = False
) -> Tensor:
    head_norm = norm and QKNorm(norm.weight, norm.weight, norm.eps)
    no_cache = heads.new_empty(2, 0, 0, 1, 0)
    return rope_and_cache(heads, no_cache, None, cos_sin, head_norm, heads.shape[1], pdl=pdl)


def rope_and_cache(
    qkv: Tensor,
    cache: Tensor,
    slots: Tensor | None,
    cos_sin: Tensor | None,
    norm: QKNorm | None,
    query_heads: int | None = None,
    *,
    pdl: bool = False,
) -> Tensor:
    """Here the tokens of `qkv` may be strided."""
    tokens, heads, head_dim = qkv.shape
    kv_heads = cache.shape[3]
    query_heads = query_heads or heads - 2 * kv_heads
    query_weight, key_weight, eps, norms_values = norm or (None, None, 0.0, False)
    written_heads = kv_heads if heads > query_heads else 0
    block_heads = 16 if head_dim <= 256 else 4
    _rope_and_cache[(tokens, triton.cdiv(query_heads + 2 * written_heads, block_heads))](
        qkv,
        qkv.stride(0),
        cache[0],
        cache[1],
        slots,
        cos_sin,
        query_weight,
        key_weight,
        eps,
        QUERY_HEADS=query_heads,
        KV_HEADS=written_heads,
        VALUES_ARE_KEYS=heads == query_heads + kv_heads,
        NORMS_VALUES=norms_values,
        QUANT_MAX=torch.finfo(cache.dtype).max if cache.itemsize == 1 else None,
        HALF=head_dim // 2,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=triton.next_power_of_2(head_dim // 2),
        **launch_options(pdl),
    )
    return qkv[:, :query_heads]


@triton.jit
def _rope_and_cache(
    qkv_ptr: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    query_weight_ptr: tl.tensor,
    key_weight_ptr: tl.tensor,
    eps: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    VALUES_ARE_KEYS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    QUANT_MAX: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = dims < HALF
    inside = (heads < QUERY_HEADS + 2 * KV_HEADS) & in_half
    is_query = heads < QUERY_HEADS
    is_value = heads >= QUERY_HEADS + KV_HEADS

    source = qkv_ptr + token * TOKEN_STRIDE + heads * 2 * HALF + dims
    if VALUES_ARE_KEYS:
        source -= tl.where(is_value, KV_HEADS, 0) * 2 * HALF
    raw_low = tl.load(source, inside, 0.0)
    raw_high = tl.load(source + HALF, inside, 0.0)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps)
        if NORMS_VALUES:
            raw_low, raw_high = low * scale, high * scale
        low *= scale * tl.where(
            is_query,
            tl.load(query_weight_ptr + dims, in_half, 0.0),
            tl.load(key_weight_ptr + dims, in_half, 0.0),
        )
        high *= scale * tl.where(
            is_query,
            tl.load(query_weight_ptr + HALF + dims, in_half, 0.0),
            tl.load(key_weight_ptr + HALF + dims, in_half, 0.0),
        )
    if cos_sin_ptr is not None:
        cos = tl.load(cos_sin_ptr + token * 2 * HALF + dims, in_half, 0.0)
        sin = tl.load(cos_sin_ptr + token * 2 * HALF + HALF + dims, in_half, 0.0)
        low, high = low * cos - high * sin, high * cos + low * sin

    tl.store(source, low, inside & is_query)
    tl.store(source + HALF, high, inside & is_query)
    if QUANT_MAX is not None:
        low, high = _clamp(low, QUANT_MAX), _clamp(high, QUANT_MAX)
        raw_low, raw_high = _clamp(raw_low, QUANT_MAX), _clamp(raw_high, QUANT_MAX)
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + token).to(tl.int64)
        key = keys_ptr + (slot * KV_HEADS + heads - QUERY_HEADS) * 2 * HALF + dims
        tl.store(key, low, inside & ~is_query & ~is_value)
        tl.store(key + HALF, high, inside & ~is_query & ~is_value)
        value = values_ptr + (slot * KV_HEADS + heads - QUERY_HEADS - KV_HEADS) * 2 * HALF + dims
        tl.store(value, raw_low, inside & is_value)
        tl.store(value + HALF, raw_high, inside & is_value)


@triton.jit
def _clamp(x: tl.tensor, QUANT_MAX: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x.to(tl.float32), -QUANT_MAX), QUANT_MAX)
