"""Triton kernels that attend to a list of blocks for each token, with KV splits."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.tiles import init_softmax
from outrider_kernels.dependent_launch import pdl_wait


@triton.jit(do_not_specialize=["positions_ptr"])
def attend_to_blocks(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOP_BLOCKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one split of one token's keys, for the query heads of one KV head."""
    pdl_wait(PDL)
    token, kv_head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    length = tl.load(positions_ptr + token).to(tl.int32) + 1
    key_count = tl.minimum(length, TOP_BLOCKS * BLOCK_TOKENS + length % BLOCK_TOKENS)
    span = tl.cdiv(key_count, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, key_count)

    members, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DIM)[None, :]
    heads, inside = kv_head * GROUP + members, (members[:, None] < GROUP) & (dims < HEAD_DIM)
    query_at = token * QUERY_STRIDE + heads[:, None] * HEAD_DIM + dims
    queries = tl.load(queries_ptr + query_at, inside, 0.0)
    m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
    for start in range(first, end, BLOCK_N):
        ranks = start + tl.arange(0, BLOCK_N)
        slots = tl.load(slots_ptr + token * SLOT_STRIDE + ranks // BLOCK_TOKENS, ranks < end, 0)
        in_page = (slots % PAGE_TOKENS + ranks % BLOCK_TOKENS) * KV_HEADS + kv_head
        at = (slots // PAGE_TOKENS).to(tl.int64) * PAGE_STRIDE + in_page * HEAD_DIM
        is_key = (ranks[:, None] < end) & (dims < HEAD_DIM)
        keys = tl.load(keys_ptr + at[:, None] + dims, is_key, 0.0)
        values = tl.load(values_ptr + at[:, None] + dims, is_key, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE_LOG2
        scores = tl.where(ranks[None, :] < end, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * rescale + tl.sum(weights, 1)
        acc = tl.dot(
            weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee"
        )
        m_i = m_new
    l_i = tl.maximum(l_i, 1.0)  # an empty split keeps its `m_i`, and so has no weight
    index = token * KV_HEADS * GROUP + heads
    if partials_ptr is None:
        tl.store(out_ptr + index[:, None] * HEAD_DIM + dims, acc / l_i[:, None], inside)
    else:
        index = index * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials_ptr + index[:, None] * HEAD_DIM + dims, acc / l_i[:, None], inside)
        tl.store(log_sums_ptr + index, m_i + tl.log2(l_i), members < GROUP)


@triton.jit(do_not_specialize=["split_count"])
def merge_splits(
    partials_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    split_count: tl.tensor,
    BLOCK_SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one head of one token."""
    pdl_wait(PDL)
    head, dims = tl.program_id(0), tl.arange(0, BLOCK_DIM)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    index, is_split = head * split_count + splits, splits < split_count
    log_sums = tl.load(log_sums_ptr + index, is_split, float("-inf"))
    inside = is_split & (dims[None, :] < HEAD_DIM)
    partials = tl.load(partials_ptr + index * HEAD_DIM + dims[None, :], inside, 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums))
    merged = tl.sum(partials * weights, 0) / tl.sum(weights)
    tl.store(out_ptr + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)
