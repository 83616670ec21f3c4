"""The Triton kernels that rotate heads, compress groups, and attend to a window and to entries."""

import math

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import store_partial
from outrider_kernels.latent_attention.flashdecoding.attention_kernels import (
    add_latents,
    empty_softmax,
    load_slots,
)
from outrider_kernels.sparse_attention.indexer import VARYING

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def rotate_heads(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor | None,
    cos_sin_ptr: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIGN: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program takes a few heads of one token."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    ptrs, inside = x_ptr + token * TOKEN_STRIDE + heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    x = tl.load(ptrs, inside, 0.0).to(tl.float32)
    x = _norm_and_rotate(
        x, norm_ptr, cos_sin_ptr + token * ANGLES, SIGN, DIM, ANGLES, ROTARY_DIM, EPS
    )
    tl.debug_barrier()  # in place, no warp may write what another has yet to read
    tl.store(ptrs, x, inside)


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    norm_ptr: tl.tensor | None,
    cos_sin_ptr: tl.tensor,
    SIGN: tl.constexpr,
    DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """One token's [heads, channels] in float32, with zeros beyond `DIM`."""
    HEADS: tl.constexpr = x.shape[0]
    BLOCK_DIM: tl.constexpr = x.shape[1]
    if norm_ptr is not None:
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + EPS)
        x *= tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
    pairs = tl.arange(0, BLOCK_DIM // 2)[None, :] - (DIM - ROTARY_DIM) // 2
    is_rotated = (pairs >= 0) & (pairs < ROTARY_DIM // 2)
    cos = tl.load(cos_sin_ptr + pairs, is_rotated, 1.0)
    sin = tl.load(cos_sin_ptr + ANGLES // 2 + pairs, is_rotated, 0.0) * SIGN
    even, odd = tl.split(tl.reshape(x, [HEADS, BLOCK_DIM // 2, 2]))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), [HEADS, BLOCK_DIM])


@triton.jit(do_not_specialize=[*VARYING, "entry_table_stride"])
def compress_groups(
    pending_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    entry_table_ptr: tl.tensor,
    entry_table_stride: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    HALVES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_ENTRIES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ANGLES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program takes one token, and has work only if that ends a group."""
    token = tl.program_id(0).to(tl.int64)
    row, last = tl.load(rows_ptr + token), tl.load(positions_ptr + token).to(tl.int32)
    if last % GROUP_TOKENS != GROUP_TOKENS - 1:
        return
    WIDTH: tl.constexpr = HALVES * DIM
    MEMBERS: tl.constexpr = HALVES * GROUP_TOKENS
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    highest = tl.full([1, BLOCK_DIM], -1e30, tl.float32)
    total, pooled = tl.zeros_like(highest), tl.zeros_like(highest)
    for start in range(0, MEMBERS, BLOCK_TOKENS):
        members = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        positions = last + 1 - MEMBERS + members
        exists = (positions >= 0) & (members < MEMBERS)
        pages = tl.load(table_ptr + row * table_stride + positions // PAGE_TOKENS, exists, 0)
        slots = pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        columns, inside = members // GROUP_TOKENS * DIM + dims, exists & (dims < DIM)
        ptrs = pending_ptr + slots * (2 * WIDTH) + columns
        gates = tl.load(ptrs + WIDTH, inside, 0.0).to(tl.float32)
        gates += tl.load(bias_ptr + members % GROUP_TOKENS * WIDTH + columns, inside, 0.0)
        gates = tl.where(exists, gates, float("-inf"))
        higher = tl.maximum(highest, tl.max(gates, 0)[None, :])
        weights, rescale = tl.exp(gates - higher), tl.exp(highest - higher)
        values = tl.load(ptrs, inside, 0.0).to(tl.float32)
        total = total * rescale + tl.sum(weights, 0)[None, :]
        pooled = pooled * rescale + tl.sum(weights * values, 0)[None, :]
        highest = higher
    entry = _norm_and_rotate(
        pooled / total, norm_ptr, cos_sin_ptr + token * ANGLES, 1, DIM, ANGLES, ROTARY_DIM, EPS
    )
    page = tl.load(entry_table_ptr + row * entry_table_stride + last // PAGE_TOKENS).to(tl.int64)
    slot = page * PAGE_ENTRIES + last % PAGE_TOKENS // GROUP_TOKENS
    tl.store(entries_ptr + slot * DIM + dims, entry, dims < DIM)


@triton.jit(do_not_specialize=[*VARYING, "lists_ptr", "list_stride"])
def attend_to_window_and_entries(
    queries_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    entries_ptr: tl.tensor | None,
    lists_ptr: tl.tensor | None,
    list_stride: tl.tensor,
    window_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    L: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    TOP_ENTRIES: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes one split of one token's entries, for `BLOCK_M` heads.

    The first split also has the window and the sinks. With `TOP_ENTRIES`, `lists_ptr` has each
    token's selected slots, and without them it is the entries' page table.
    """
    BLOCKS: tl.constexpr = (L.HEADS + BLOCK_M - 1) // BLOCK_M
    token, split = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1)
    heads, splits = tl.program_id(0) % BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M), tl.num_programs(1)
    row, length = tl.load(rows_ptr + token), tl.load(positions_ptr + token).to(tl.int32) + 1
    q_rows, used = token * L.HEADS + heads, heads < L.HEADS
    queries, no_rope = load_slots(queries_ptr + q_rows * L.RANK, used, L)
    last_seen = tl.zeros([BLOCK_M], tl.int32) + length

    m_i, sums, acc = empty_softmax(L, BLOCK_M, BLOCK_N)
    m_i, sums, acc = add_latents(
        m_i, sums, acc, queries, no_rope, window_ptr, table_ptr + row * table_stride,
        tl.where(split == 0, tl.maximum(length - WINDOW, 0), length), length, last_seen,
        L, SCALE_LOG2, PAGE_TOKENS, 1,
    )  # fmt: skip
    if entries_ptr is not None:
        count = length // GROUP_TOKENS
        PAGE_STEP: tl.constexpr = (GROUP_TOKENS + PAGE_TOKENS - 1) // PAGE_TOKENS
        PAGE_ENTRIES: tl.constexpr = 1 if TOP_ENTRIES else PAGE_STEP * PAGE_TOKENS // GROUP_TOKENS
        if TOP_ENTRIES:
            count = tl.minimum(count, TOP_ENTRIES)
            lists_ptr += token * list_stride
        else:
            lists_ptr += row * list_stride + (PAGE_STEP - 1)
        span = tl.cdiv(count, splits * BLOCK_N) * BLOCK_N
        m_i, sums, acc = add_latents(
            m_i, sums, acc, queries, no_rope, entries_ptr, lists_ptr,
            split * span, tl.minimum((split + 1) * span, count), last_seen,
            L, SCALE_LOG2, PAGE_ENTRIES, PAGE_STEP,
        )  # fmt: skip

    sinks = tl.where(split == 0, tl.load(sinks_ptr + heads, used, 0.0) * _LOG2_E, -1e30)
    m_new = tl.maximum(m_i, sinks)
    rescale = tl.exp2(m_i - m_new)
    m_i, l_i = m_new, tl.sum(sums, 0) * rescale + tl.exp2(sinks - m_new)
    acc = tl.trans(acc * rescale[None, :])
    if splits == 1:
        dims = tl.arange(0, L.BLOCK_RANK)[None, :]
        inside = used[:, None] & (dims < L.RANK)
        tl.store(out_ptr + q_rows[:, None] * L.RANK + dims, acc / l_i[:, None], inside)
    else:
        at = q_rows[:, None] * splits + split
        store_partial(partials_ptr, log_sums_ptr, at, used[:, None], m_i, l_i, acc, L.RANK)
