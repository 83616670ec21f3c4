"""What the prefill and decode kernels share: tile sizes and the online softmax loop.

A program takes the query heads of one KV head, for one or more tokens. A query row is one such head
of one token. As in FlashAttention, `m_i` is a row's highest score, `l_i` its sum of weights, and
`acc` its sum of weighted values.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from outrider_kernels.attention.base import AttentionSpec

_LOG2_E = tl.constexpr(math.log2(math.e))
_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)


class AttentionTiling(NamedTuple):
    """An attention kernel's launch configuration."""

    block_m: int  # query rows
    block_n: int  # keys
    warps: int
    stages: int


def wide_tiling(spec: AttentionSpec) -> AttentionTiling:
    """For many tokens that see the same keys."""
    major, shrink = capability(spec.device)[0], head_shrink(spec)
    if major < 8:
        shrink *= 2  # a T4 has 64 KiB of shared memory
    stages = 5 if major in (9, 10) else 3  # five keep two tiles in flight, and take 130 KiB
    q_rows = 128 if _has_room_for_wide_heads(spec) else 128 // shrink
    return AttentionTiling(max(q_rows, min_block_m(spec)), max(64 // shrink, 16), 8, stages)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)


def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # under Triton's interpreter
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def constants(spec: AttentionSpec, tiling: AttentionTiling) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    return {
        "SCALE_LOG2": spec.scale * math.log2(math.e),
        "CAP_LOG2": (spec.softcap or 0) * math.log2(math.e),
        "WINDOW": spec.window or 0,
        "CHUNKED": spec.chunked,
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.query_heads // spec.kv_heads,
        "HEAD_DIM": spec.head_dim,
        "PAGE_TOKENS": spec.page_tokens,
        "INVARIANT": spec.invariant,
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "BLOCK_DIM": max(triton.next_power_of_2(spec.head_dim), 16),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def min_block_m(spec: AttentionSpec, tokens: int = 1) -> int:
    return int(max(triton.next_power_of_2(tokens * spec.query_heads // spec.kv_heads), 16))


def _has_room_for_wide_heads(spec: AttentionSpec) -> bool:
    """With 227 KiB of shared memory, heads of up to 256 need not take half-size tiles."""
    return (
        capability(spec.device)[0] in (9, 10)
        and spec.dtype.itemsize == 2
        and head_shrink(spec) == 2
    )


def head_shrink(spec: AttentionSpec) -> int:
    """Wide heads take smaller tiles, to fit in shared memory."""
    head_bytes = spec.head_dim * spec.dtype.itemsize
    return int(triton.next_power_of_2(triton.cdiv(head_bytes, 256)))


@triton.jit
def init_softmax(
    BLOCK_M: tl.constexpr, BLOCK_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The `m_i`, `l_i` and `acc` of no keys."""
    m_i = tl.full([BLOCK_M], -1e30, tl.float32)
    return m_i, tl.zeros_like(m_i), tl.zeros([BLOCK_M, BLOCK_DIM], tl.float32)


@triton.jit
def scale_scores(products: tl.tensor, scale_log2: tl.tensor, CAP_LOG2: tl.constexpr) -> tl.tensor:
    scores = products * scale_log2
    if CAP_LOG2 > 0:
        scores = tl.fma(tl.sigmoid(scores * (2 / CAP_LOG2)), 2 * CAP_LOG2, -CAP_LOG2)
    return scores


@triton.jit
def first_visible(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first key that a query there sees."""
    if WINDOW == 0:
        first = 0
    elif CHUNKED:
        first = position // WINDOW * WINDOW
    else:
        first = tl.maximum(position - WINDOW + 1, 0)
    return first


@triton.jit
def load_sinks(sinks_ptr: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `m_i` and `l_i` of a softmax that has only the sinks of `heads` so far."""
    m_i = tl.maximum(tl.load(sinks_ptr + heads) * _LOG2_E, -1e30)
    return m_i, tl.full(m_i.shape, 1.0, tl.float32)


@triton.jit
def _scaled_to_float16(queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Divide each row by the power of two that brings it to the top of float16's range.

    Also returns those powers, as [rows, 1].
    """
    wide = queries.to(tl.float32)
    maxima = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)[:, None]
    exponents = (maxima.to(tl.int32, bitcast=True) >> 23) - 14  # with float32's bias of 127
    inverses = ((254 - exponents) << 23).to(tl.float32, bitcast=True)
    return (wide * inverses).to(tl.float16), (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def _as_16_bit_operand(tile: tl.tensor) -> tl.tensor:
    """Hides from the compiler that a tile was loaded as FP8.

    Otherwise it gives each `mma.sync` 16 scattered terms of 32, where `wgmma` sums 16 adjacent
    ones, and the two round differently. It does not look behind an impure instruction.
    """
    if _HAS_PTX and tile.dtype.primitive_bitwidth == 16:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)
    return tile


@triton.jit
def invariant_softmax(
    products: tl.tensor, m_i: tl.tensor, l_i: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax: its weights, the factor for earlier ones, `m_i` and `l_i`.

    A float sum would depend on the tile's layout over the threads, so the weights are summed as
    integers. The bits of 2 + weight are 2**30 + weight * 2**22, and every four 2**30 wrap to zero.
    """
    m_new = tl.maximum(m_i, tl.max(products, 1) * SCALE)
    weights, rescale = tl.exp2(tl.fma(products, SCALE, -m_new[:, None])), tl.exp2(m_i - m_new)
    units = tl.sum((weights + 2.0).to(tl.uint32, bitcast=True), 1)
    return weights, rescale, m_new, tl.fma(l_i, rescale, units.to(tl.float32) * 2.0**-22)


@triton.jit
def attend_to_keys(
    queries: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    q_positions: tl.tensor,
    min_position: tl.tensor,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INVARIANT: tl.constexpr,
    VALUE_DIM: tl.constexpr = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add the keys in [first, end) to an online softmax, for each row up to its `last_seen`.

    `keys_ptr` and `values_ptr` point at the program's KV head. A sliding window counts back from
    each row's entry in `q_positions`, the lowest of which is `min_position`. With `VALUE_DIM`,
    values have that size, and a narrower `acc` takes only that many of their columns.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    scales = SCALE_LOG2
    SCALES_LATE: tl.constexpr = (
        INVARIANT and CAP_LOG2 == 0 and not keys_ptr.dtype.element_ty.is_fp8()
    )
    if keys_ptr.dtype.element_ty.is_fp8() and queries.dtype.is_bf16():
        queries, scales = _scaled_to_float16(queries)  # FP8 converts to it far faster
        scales *= SCALE_LOG2
    for start in range(first, end, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        written = positions < end
        if WINDOW > 0:
            written &= positions >= first_visible(min_position, WINDOW, CHUNKED)
        pages = tl.load(pages_ptr + positions // PAGE_TOKENS, written, 0)
        slots = pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        at = slots[:, None] * (KV_HEADS * HEAD_DIM) + dims
        inside = written[:, None] & (dims < HEAD_DIM)
        keys = tl.load(keys_ptr + at, inside, 0.0).to(queries.dtype)
        if VALUE_DIM is not None and (acc.shape[1] < queries.shape[1] or VALUE_DIM != HEAD_DIM):
            columns = tl.arange(0, acc.shape[1])[None, :]
            at = slots[:, None] * (KV_HEADS * VALUE_DIM) + columns
            inside = written[:, None] & (columns < VALUE_DIM)
        values = tl.load(values_ptr + at, inside, 0.0).to(queries.dtype)
        if INVARIANT and keys_ptr.dtype.element_ty.is_fp8():
            keys, values = _as_16_bit_operand(keys), _as_16_bit_operand(values)

        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = products if SCALES_LATE else scale_scores(products, scales, CAP_LOG2)
        scores = tl.where(positions[None, :] <= last_seen, scores, float("-inf"))
        if WINDOW > 0:
            in_window = positions[None, :] >= first_visible(q_positions, WINDOW, CHUNKED)
            scores = tl.where(in_window, scores, float("-inf"))
        if INVARIANT:
            weights, rescale, m_new, l_i = invariant_softmax(
                scores, m_i, l_i, SCALE_LOG2 if SCALES_LATE else 1.0
            )
        else:
            m_new = tl.maximum(m_i, tl.max(scores, 1))
            weights = tl.exp2(scores - m_new[:, None])
            rescale = tl.exp2(m_i - m_new)
            l_i = l_i * rescale + tl.sum(weights, 1)
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )
        m_i = m_new
    return m_i, l_i, acc
