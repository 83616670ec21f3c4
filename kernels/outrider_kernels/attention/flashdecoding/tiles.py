"""What the kernels share: the size of their tiles, and the steps that they are made of.

A program takes the query heads of one KV head, for one or more tokens. A lane is one such head
of one token.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from outrider_kernels.attention.base import AttentionSpec

_UNITS = tl.constexpr(2.0**25)  # in a weight of 1; those of 64 keys just fit in 32 bits


class Tiling(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int


def wide_tiling(attention_spec: AttentionSpec) -> Tiling:
    """For many tokens that see the same keys."""
    major, shrink = capability(attention_spec.device)[0], _shrink(attention_spec)
    if major < 8:
        shrink *= 2  # a T4 has 64 KiB of shared memory
    stages = 5 if major in (9, 10) else 3  # five keep two tiles on their way, and take 130 KiB
    return Tiling(
        max(128 // shrink, _group_lanes(attention_spec)), max(64 // shrink, 16), 8, stages
    )


def narrow_tiling(attention_spec: AttentionSpec, tokens: int = 1) -> Tiling:
    """For one token, or a few of one sequence."""
    lanes = _group_lanes(attention_spec, tokens)
    is_like_wide = attention_spec.invariant or tokens > 1
    keys = (
        wide_tiling(attention_spec).keys if is_like_wide else max(64 // _shrink(attention_spec), 16)
    )
    if (
        attention_spec.fp8_cache and lanes == 16
    ):  # smaller programs, so that as many bytes are under way
        return Tiling(lanes, keys, 2, 3)
    return Tiling(lanes, keys, 8 if tokens > 1 and lanes > 64 else 4, 3)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # under Triton's interpreter
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def constants(attention_spec: AttentionSpec, tiling: Tiling) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    return {
        "SCALE_LOG2": attention_spec.scale * math.log2(math.e),
        "CAP_LOG2": (attention_spec.softcap or 0) * math.log2(math.e),
        "WINDOW": attention_spec.window or 0,
        "KV_HEADS": attention_spec.kv_heads,
        "GROUP": attention_spec.query_heads // attention_spec.kv_heads,
        "HEAD_DIM": attention_spec.head_dim,
        "PAGE_TOKENS": attention_spec.page_tokens,
        "INVARIANT": attention_spec.invariant,
        "BLOCK_LANES": tiling.lanes,
        "BLOCK_KEYS": tiling.keys,
        "BLOCK_DIM": max(triton.next_power_of_2(attention_spec.head_dim), 16),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def _group_lanes(attention_spec: AttentionSpec, tokens: int = 1) -> int:
    return int(
        max(
            triton.next_power_of_2(tokens * attention_spec.query_heads // attention_spec.kv_heads),
            16,
        )
    )


def _shrink(attention_spec: AttentionSpec) -> int:
    """Wide heads take smaller tiles, to fit in shared memory."""
    head_bytes = attention_spec.head_dim * attention_spec.dtype.itemsize
    return int(triton.next_power_of_2(triton.cdiv(head_bytes, 256)))


@triton.jit
def empty_softmax(
    BLOCK_LANES: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's highest score, its sum of weights, and its sum of weighted values."""
    peak = tl.full([BLOCK_LANES], -1e30, tl.float32)
    return peak, tl.zeros_like(peak), tl.zeros([BLOCK_LANES, BLOCK_DIM], tl.float32)


@triton.jit
def scores_of(products: tl.tensor, scale_log2: tl.tensor, CAP_LOG2: tl.constexpr) -> tl.tensor:
    scores = products * scale_log2
    if CAP_LOG2 > 0:
        scores = tl.fma(tl.sigmoid(scores * (2 / CAP_LOG2)), 2 * CAP_LOG2, -CAP_LOG2)
    return scores


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The first key that a query there sees, rounded down to a multiple of `STEP`."""
    return tl.maximum(position - WINDOW + 1, 0) // STEP * STEP


@triton.jit
def _scaled_to_float16(queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each lane, divided by the power of two that brings it to the top of float16's range.

    Also those powers, as [lanes, 1].
    """
    wide = queries.to(tl.float32)
    peaks = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)[:, None]
    exponents = (peaks.to(tl.int32, bitcast=True) >> 23) - 14  # with float32's bias of 127
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return (wide * inverses).to(tl.float16), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def attend_to(
    queries: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    attended: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    asking_from: tl.tensor,
    first_asking: tl.tensor,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the keys from `first` to before `end` to a softmax, for each lane up to `last_seen`.

    `keys_ptr` and `values_ptr` point at the program's own KV head. A window counts back from each
    lane's position in `asking_from`, the lowest of which is `first_asking`.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    scales = SCALE_LOG2
    if keys_ptr.dtype.element_ty.is_fp8() and queries.dtype.is_bf16():
        queries, scales = _scaled_to_float16(queries)  # a GPU turns FP8 into that far more quickly
        scales *= SCALE_LOG2
    for start in range(first, end, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        written = positions < end
        if WINDOW > 0:
            written &= positions > first_asking - WINDOW
        pages = tl.load(pages_ptr + positions // PAGE_TOKENS, written, 0)
        slots = pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        at = slots[:, None] * (KV_HEADS * HEAD_DIM) + dims
        inside = written[:, None] & (dims < HEAD_DIM)
        keys = tl.load(keys_ptr + at, inside, 0.0).to(queries.dtype)
        values = tl.load(values_ptr + at, inside, 0.0).to(queries.dtype)

        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = scores_of(products, scales, CAP_LOG2)
        scores = tl.where(positions[None, :] <= last_seen, scores, float("-inf"))
        if WINDOW > 0:
            scores = tl.where(positions[None, :] > asking_from - WINDOW, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        if INVARIANT:  # a sum of floats would depend on how the tile lies over the threads
            units = (weights * _UNITS + 0.5).to(tl.uint32)
            total = tl.fma(total, fade, tl.sum(units, 1).to(tl.float32) * (1 / _UNITS))
        else:
            total = total * fade + tl.sum(weights, 1)
        attended = tl.dot(
            weights.to(values.dtype), values, attended * fade[:, None], input_precision="ieee"
        )
        peak = new_peak
    return peak, total, attended
