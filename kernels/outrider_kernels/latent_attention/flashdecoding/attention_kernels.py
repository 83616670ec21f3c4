"""Attention of absorbed queries to the latent cache, whose keys are their own values.

A tile of the cache is loaded once, for both products and for all of a program's heads. The products
are transposed: keys and the latent's channels are their rows, and query rows their columns. So even
16 heads fill Hopper's matrix instructions, which take 64 rows.
"""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import store_partial, store_split
from outrider_kernels.attention.flashdecoding.planning import SPLIT_FIELDS
from outrider_kernels.attention.flashdecoding.prefill.tasks import read_task, split_keys
from outrider_kernels.dependent_launch import pdl_wait

_SPLIT_FIELDS = tl.constexpr(SPLIT_FIELDS)


@triton.jit
def attend_to_latents(
    query_ptrs: tl.tensor,
    used: tl.tensor,
    cache_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    L: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The `m_i`, `l_i` and `acc` of the keys in [first, end), for each row up to its `last_seen`.

    `query_ptrs`, `used` and `last_seen` are [rows]. With pages of one token, `pages_ptr` is any
    list of slots.
    """
    queries, rope_queries = load_slots(query_ptrs, used, L)
    m_i, sums, acc = empty_softmax(L, query_ptrs.shape[0], BLOCK_N)
    m_i, sums, acc = add_latents(
        m_i, sums, acc, queries, rope_queries, cache_ptr, pages_ptr, first, end, last_seen,
        L, SCALE_LOG2, PAGE_TOKENS, 1,
    )  # fmt: skip
    return m_i, tl.sum(sums, 0), tl.trans(acc)


@triton.jit
def empty_softmax(
    L: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`m_i`, then `l_i` before the warps exchange theirs, and `acc` transposed."""
    m_i, sums = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    return m_i, sums, tl.full([L.BLOCK_RANK, BLOCK_M], 0, tl.float32)


@triton.jit
def add_latents(
    m_i: tl.tensor,
    sums: tl.tensor,
    acc: tl.tensor,
    queries: tl.tensor,
    rope_queries: tl.tensor,
    cache_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    L: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PAGE_STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Continues a softmax with more keys, which lie in every `PAGE_STEP`-th of the listed pages."""
    BLOCK_N: tl.constexpr = sums.shape[0]
    offsets = tl.arange(0, BLOCK_N)
    # Loaded a tile ahead, so that all of the pipeline's stages go to the latents.
    ahead = first + offsets
    pages = tl.load(pages_ptr + ahead // PAGE_TOKENS * PAGE_STEP, ahead < end, 0)
    for start in range(first, end, BLOCK_N):
        positions = start + offsets
        # Without the hint, Triton 3.6 takes every slot for a multiple of PAGE_TOKENS, and makes
        # loads that are wider than the alignment of a slot.
        slots = tl.multiple_of(pages * PAGE_TOKENS + positions % PAGE_TOKENS, 1).to(tl.int64)
        latents, rope_keys = load_slots(cache_ptr + slots * L.SLOT_DIM, positions < end, L)
        following = positions + BLOCK_N
        pages = tl.load(pages_ptr + following // PAGE_TOKENS * PAGE_STEP, following < end, 0)

        if L.ROPE_DIM > 0:
            products = tl.dot(rope_keys, tl.trans(rope_queries), input_precision="ieee")
            products = tl.dot(latents, tl.trans(queries), products, input_precision="ieee")
        else:
            products = tl.dot(latents, tl.trans(queries), input_precision="ieee")
        visible = positions[:, None] <= tl.minimum(last_seen, end - 1)[None, :]
        scores = tl.where(visible, products * SCALE_LOG2, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 0))
        weights, rescale = tl.exp2(scores - m_new[None, :]), tl.exp2(m_i - m_new)[None, :]
        m_i, sums = m_new, sums * rescale + weights
        acc = tl.dot(
            tl.trans(latents), weights.to(latents.dtype), acc * rescale, input_precision="ieee"
        )
    return m_i, sums, acc


@triton.jit
def load_slots(ptrs: tl.tensor, used: tl.tensor, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The latent part and the rotated part of cached tokens, or of absorbed queries."""
    ranks, ropes = tl.arange(0, L.BLOCK_RANK)[None, :], tl.arange(0, L.BLOCK_ROPE)[None, :]
    return (
        tl.load(ptrs[:, None] + ranks, used[:, None] & (ranks < L.RANK), 0.0),
        tl.load(ptrs[:, None] + L.RANK + ropes, used[:, None] & (ropes < L.ROPE_DIM), 0.0),
    )


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def decode_latents(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor | None,
    L: tl.constexpr,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `attend_unique`, for `GROUP` of the heads. Without `out_ptr` it leaves only partials."""
    GROUPS: tl.constexpr = L.HEADS // GROUP
    group = tl.program_id(0) % GROUPS
    sequence, first, end, partial, partial_count = read_split(splits_ptr, GROUPS)
    if partial_count == 0:
        pdl_wait(PDL)
        return
    row = tl.load(rows_ptr + sequence)
    position = tl.load(computed_ptr + row).to(tl.int32)
    pages_ptr, end = page_table_ptr + row * table_stride, tl.minimum(end, position + QUERIES)
    pdl_wait(PDL)

    q_rows = tl.arange(0, BLOCK_M)
    tokens, heads = q_rows // GROUP, group * GROUP + q_rows % GROUP
    used = tokens < QUERIES
    m_i, l_i, acc = attend_to_latents(
        queries_ptr + ((sequence * QUERIES + tokens) * L.HEADS + heads) * L.SLOT_DIM, used,
        cache_ptr, pages_ptr, first, end, position + tokens, L, SCALE_LOG2, PAGE_TOKENS, BLOCK_N,
    )  # fmt: skip
    if out_ptr is None:
        at = (partial * GROUPS + group) * (QUERIES * GROUP) + q_rows[:, None]
        store_partial(partials_ptr, lse_ptr, at, used[:, None], m_i, l_i, acc, L.RANK)
    else:
        store_split(
            m_i, l_i, acc, out_ptr, partials_ptr, lse_ptr, sequence, group, partial, partial_count,
            QUERIES, GROUPS, GROUP, L.RANK,
        )  # fmt: skip


@triton.jit
def read_split(splits_ptr: tl.tensor, GROUPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's sequence, first key, end and partial, and the sequence's number of those."""
    split_ptr = splits_ptr + tl.program_id(0) // GROUPS * _SPLIT_FIELDS
    sequence, first, end = tl.load(split_ptr), tl.load(split_ptr + 1), tl.load(split_ptr + 2)
    return sequence, first, end, tl.load(split_ptr + 3), tl.load(split_ptr + 5)


@triton.jit(do_not_specialize=["rows_ptr", "query_starts_ptr", "table_stride"])
def prefill_latents(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    L: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """As `attend_prefill`. No bit of an unsplit row depends on the block that it is in."""
    for task in range(tl.program_id(0), tl.load(plan_ptr), tl.num_programs(0)):
        sequence, first_q_row, split, splits, partial, query_start, query_count = read_task(
            plan_ptr, query_starts_ptr, task
        )
        row = tl.load(rows_ptr + sequence)
        computed = tl.load(computed_ptr + row).to(tl.int32)
        q_rows = first_q_row + tl.arange(0, G.BLOCK_M)
        tokens, at = q_rows // L.HEADS, query_start * L.HEADS + q_rows
        used, last_seen = tokens < query_count, computed + tokens
        end = computed + tl.minimum((first_q_row + G.BLOCK_M - 1) // L.HEADS + 1, query_count)
        first, end = split_keys(0, end, split, splits, G.BLOCK_N)
        m_i, l_i, acc = attend_to_latents(
            queries_ptr + at * L.SLOT_DIM, used, cache_ptr, page_table_ptr + row * table_stride,
            first, end, last_seen, L, G.SCALE_LOG2, G.PAGE_TOKENS, G.BLOCK_N,
        )  # fmt: skip
        if splits == 1:
            ranks = tl.arange(0, L.BLOCK_RANK)[None, :]
            inside = used[:, None] & (ranks < L.RANK)
            tl.store(out_ptr + at[:, None] * L.RANK + ranks, acc / l_i[:, None], inside)
        else:
            partial_at = partial * G.BLOCK_M + tl.arange(0, G.BLOCK_M)[:, None]
            store_partial(partials_ptr, lse_ptr, partial_at, partial_at >= 0, m_i, l_i, acc, L.RANK)
