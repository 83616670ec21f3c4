"""The decode kernels. `planning` defines their splits and partials."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.planning import KEY_STEP, OPEN_END, SPLIT_FIELDS
from outrider_kernels.attention.flashdecoding.tiles import (
    attend_to_keys,
    first_visible,
    init_softmax,
    load_sinks,
    scale_scores,
)
from outrider_kernels.dependent_launch import pdl_wait

_KEY_STEP = tl.constexpr(KEY_STEP)
_OPEN_END = tl.constexpr(OPEN_END)
_SPLIT_FIELDS = tl.constexpr(SPLIT_FIELDS)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def attend_shared(
    queries_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    split_count_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    members_ptr: tl.tensor,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    INVARIANT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend to shared prefixes. A persistent kernel, so a step with none costs little."""
    task_count = tl.load(split_count_ptr) * KV_HEADS
    pdl_wait(PDL)
    for task in range(tl.program_id(0), task_count, tl.num_programs(0)):
        kv_head, split_ptr = task % KV_HEADS, splits_ptr + task // KV_HEADS * _SPLIT_FIELDS
        batch_ptr, batch_size = members_ptr + 2 * tl.load(split_ptr), tl.load(split_ptr + 1)
        first, end = tl.load(split_ptr + 2), tl.load(split_ptr + 3)
        row = tl.load(rows_ptr + tl.load(batch_ptr))

        q_rows = tl.arange(0, BLOCK_M)[:, None]
        used, heads = q_rows // GROUP < batch_size, kv_head * GROUP + q_rows % GROUP
        tokens = tl.load(batch_ptr + 2 * (q_rows // GROUP), used, 0)
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        at = tokens * token_stride + heads * HEAD_DIM + dims
        queries = tl.load(queries_ptr + at, used & (dims < HEAD_DIM), 0.0)
        m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
        m_i, l_i, acc = attend_to_keys(
            queries, m_i, l_i, acc,
            keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM,
            page_table_ptr + row * table_stride, first, end, end - 1, end, end,
            SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N,
        INVARIANT,
        )  # fmt: skip
        partials = tl.load(batch_ptr + 2 * (q_rows // GROUP) + 1, used, 0) + tl.load(split_ptr + 4)
        partial_at = partials * (KV_HEADS * GROUP) + heads
        _store_partial(partials_ptr, lse_ptr, partial_at, used, m_i, l_i, acc, HEAD_DIM)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def attend_unique(
    heads_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    eps: tl.tensor,
    gates_ptr: tl.tensor,
    CACHED: tl.constexpr,
    QUERIES: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    INVARIANT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend to one split of a sequence's unique keys. The last program to finish merges.

    Unless `CACHED`, the query's new key and value follow it in `heads_ptr`, and are cached here.
    Output gates are only for one query a sequence.
    """
    Q_ROWS: tl.constexpr = QUERIES * GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    split_ptr = splits_ptr + tl.program_id(0) // KV_HEADS * _SPLIT_FIELDS
    sequence, first, end = tl.load(split_ptr), tl.load(split_ptr + 1), tl.load(split_ptr + 2)
    partial, first_partial = tl.load(split_ptr + 3), tl.load(split_ptr + 4)
    partial_count, unique_count = tl.load(split_ptr + 5), tl.load(split_ptr + 6)
    if partial_count == 0:
        pdl_wait(PDL)
        return
    row, token = tl.load(rows_ptr + sequence), sequence * QUERIES
    position = tl.load(computed_ptr + row).to(tl.int32)
    pages_ptr = page_table_ptr + row * table_stride
    page = tl.load(pages_ptr + position // PAGE_TOKENS).to(tl.int64)
    keys_ptr += kv_head * HEAD_DIM
    values_ptr += kv_head * HEAD_DIM
    is_last = end == tl.full([1], _OPEN_END, tl.int32)
    skipped = first_visible(position, WINDOW, CHUNKED) // _KEY_STEP * _KEY_STEP
    first += skipped
    end = tl.minimum(end, (position + QUERIES if CACHED else position) - skipped) + skipped
    pdl_wait(PDL)

    heads_ptr += token * token_stride
    q_rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    heads, last_seen, q_positions = kv_head * GROUP + q_rows, end - 1, position
    at = heads * HEAD_DIM
    if QUERIES > 1:
        at = q_rows // GROUP * token_stride + (kv_head * GROUP + q_rows % GROUP) * HEAD_DIM
        q_positions = position + q_rows // GROUP
        last_seen = tl.minimum(q_positions, last_seen)
    queries = _load_heads(
        heads_ptr + at,
        q_rows < Q_ROWS, cos_sin_ptr, token, query_norm_ptr, eps, HEAD_DIM, BLOCK_DIM,
    )  # fmt: skip
    m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
    if sinks_ptr is not None:  # they count once, in the last split
        m_sinks, l_sinks = load_sinks(sinks_ptr, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP)
        m_i, l_i = tl.where(is_last, m_sinks, m_i), tl.where(is_last, l_sinks, l_i)
    if not CACHED:
        # The last split caches them, and starts its softmax with them instead of reloading them.
        key_ptr = heads_ptr + (KV_HEADS * GROUP + kv_head) * HEAD_DIM + tl.zeros([1, 1], tl.int32)
        key = _load_heads(
            key_ptr, is_last[:, None], cos_sin_ptr, token, key_norm_ptr, eps, HEAD_DIM, BLOCK_DIM
        )
        fresh = is_last[:, None] & (dims < HEAD_DIM)
        value = tl.load(key_ptr + KV_HEADS * HEAD_DIM + dims, fresh, 0.0)
        slot_at = (page * PAGE_TOKENS + position % PAGE_TOKENS) * (KV_HEADS * HEAD_DIM) + dims
        tl.store(keys_ptr + slot_at, key, fresh)
        tl.store(values_ptr + slot_at, value, fresh)
        product = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
        score = tl.where(is_last, scale_scores(product, SCALE_LOG2, CAP_LOG2), float("-inf"))
        m_new = tl.maximum(m_i, score)
        weight = tl.exp2(score - m_new)
        m_i, l_i = m_new, l_i * tl.exp2(m_i - m_new) + weight
        acc += weight[:, None] * value.to(tl.float32)
    m_i, l_i, acc = attend_to_keys(
        queries, m_i, l_i, acc, keys_ptr, values_ptr, pages_ptr, first, end,
        last_seen, q_positions, position,
        SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N,
        INVARIANT,
    )  # fmt: skip

    out_ptr += (token * KV_HEADS + kv_head) * GROUP * HEAD_DIM
    gates_at = token * token_stride + kv_head * GROUP * HEAD_DIM
    if partial_count == 1:
        acc /= l_i[:, None]
        if gates_ptr is not None:
            acc *= tl.sigmoid(
                _load_gates(gates_ptr + gates_at, BLOCK_M, GROUP, HEAD_DIM, BLOCK_DIM)
            )
        _store_out(out_ptr, acc, QUERIES, KV_HEADS, GROUP, HEAD_DIM)
    else:
        partial_at = (partial * KV_HEADS + kv_head) * Q_ROWS + q_rows
        _store_partial(partials_ptr, lse_ptr, partial_at, q_rows < Q_ROWS, m_i, l_i, acc, HEAD_DIM)
        tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
        arrivals_ptr += sequence * KV_HEADS + kv_head
        if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == unique_count - 1:
            tl.store(arrivals_ptr, 0)
            first_at = (first_partial * KV_HEADS + kv_head) * Q_ROWS
            if gates_ptr is not None:  # before the merge, which hides the load's latency
                gates = _load_gates(gates_ptr + gates_at, BLOCK_GROUP, GROUP, HEAD_DIM, BLOCK_DIM)
            merged = _merge(
                partials_ptr + first_at * HEAD_DIM, lse_ptr + first_at, partial_count,
                KV_HEADS, Q_ROWS, HEAD_DIM, BLOCK_GROUP, BLOCK_DIM,
            )  # fmt: skip
            if gates_ptr is not None:
                merged *= tl.sigmoid(gates)
            _store_out(out_ptr, merged, QUERIES, KV_HEADS, GROUP, HEAD_DIM)


@triton.jit
def _load_heads(
    heads_ptr: tl.tensor,
    used: tl.tensor,
    cos_sin_ptr: tl.tensor,
    token: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """[q_rows, BLOCK_DIM], with QK norm and RoPE applied if their pointers are given."""
    HALF: tl.constexpr = HEAD_DIM // 2
    RUN: tl.constexpr = HALF & -HALF  # tells the compiler that it may use wide loads
    offs = tl.arange(0, BLOCK_DIM)
    dims, in_head = offs[None, :], (offs < HEAD_DIM)[None, :]
    partners = tl.max_contiguous(tl.multiple_of((offs + HALF) % HEAD_DIM, RUN), RUN)[None, :]
    angles = tl.max_contiguous(tl.multiple_of(offs % HALF, RUN), RUN)[None, :]

    heads = tl.load(heads_ptr + dims, used & in_head, 0.0).to(tl.float32)
    scale = 1.0
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(heads * heads, 1)[:, None] / HEAD_DIM + eps)
        heads *= tl.load(norm_ptr + dims, in_head, 0.0).to(tl.float32)
    if cos_sin_ptr is not None:
        others = tl.load(heads_ptr + partners, used & in_head, 0.0).to(tl.float32)
        if norm_ptr is not None:
            others *= tl.load(norm_ptr + partners).to(tl.float32)
        cos = tl.load(cos_sin_ptr + token * HEAD_DIM + angles)
        sin = tl.load(cos_sin_ptr + token * HEAD_DIM + HALF + angles)
        heads = heads * cos + tl.where(dims < HALF, -others, others) * sin
    return (heads * scale).to(heads_ptr.dtype.element_ty)


@triton.jit
def _load_gates(
    gates_ptr: tl.tensor,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    heads, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    inside = (heads < GROUP) & (dims < HEAD_DIM)
    return tl.load(gates_ptr + heads * HEAD_DIM + dims, inside, 0.0).to(tl.float32)


@triton.jit
def _store_partial(
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    at: tl.tensor,
    used: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, acc.shape[1])[None, :]
    l_i = tl.maximum(l_i, 1e-30)  # a split may lie wholly before a row's window
    tl.store(partials_ptr + at * HEAD_DIM + dims, acc / l_i[:, None], used & (dims < HEAD_DIM))
    tl.store(lse_ptr + at, (m_i + tl.log2(l_i))[:, None], used)


@triton.jit
def _merge(
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    partial_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    Q_ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """Merge the partials in split order, so that the result is deterministic."""
    BLOCK_P: tl.constexpr = max(32 // BLOCK_GROUP, 1)
    q_rows, dims = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    m_i, l_i, merged = init_softmax(BLOCK_GROUP, BLOCK_DIM)
    for start in range(0, partial_count, BLOCK_P):
        partials = start + tl.arange(0, BLOCK_P)[None, :]
        at, used = (
            partials * (KV_HEADS * Q_ROWS) + q_rows,
            (partials < partial_count) & (q_rows < Q_ROWS),
        )
        lse = tl.load(lse_ptr + at, used, float("-inf"), cache_modifier=".cg")
        values = tl.load(
            partials_ptr + at[:, :, None] * HEAD_DIM + dims[None, :, :],
            used[:, :, None] & (dims < HEAD_DIM)[None, :, :],
            0.0,
            cache_modifier=".cg",
        )
        m_new = tl.maximum(m_i, tl.max(lse, 1))
        weights, rescale = tl.exp2(lse - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * rescale + tl.sum(weights, 1)
        merged = merged * rescale[:, None] + tl.sum(values * weights[:, :, None], 1)
        m_i = m_new
    return merged / tl.maximum(l_i, 1e-30)[:, None]  # a padding row has no partial


@triton.jit
def _store_out(
    out_ptr: tl.tensor,
    acc: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    q_rows, dims = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    heads = q_rows // GROUP * (KV_HEADS * GROUP) + q_rows % GROUP
    inside = (q_rows < QUERIES * GROUP) & (dims < HEAD_DIM)
    tl.store(out_ptr + heads * HEAD_DIM + dims, acc, inside)
