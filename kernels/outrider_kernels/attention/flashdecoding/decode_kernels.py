"""The decode kernels. `planning` defines their splits and partials."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import (
    merge_if_last,
    merge_slice,
    store_partial,
    store_split,
)
from outrider_kernels.attention.flashdecoding.planning import OPEN_END, SPLIT_FIELDS
from outrider_kernels.attention.flashdecoding.segments import store_state
from outrider_kernels.attention.flashdecoding.tiles import (
    attend_to_keys,
    first_visible,
    init_softmax,
    load_sinks,
)
from outrider_kernels.dependent_launch import pdl_wait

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
    computed_ptr: tl.tensor,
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
        q_rows = tl.arange(0, BLOCK_M)[:, None]
        used, heads = q_rows // GROUP < batch_size, kv_head * GROUP + q_rows % GROUP
        tokens = tl.load(batch_ptr + 2 * (q_rows // GROUP), used, 0)
        row, q_positions, min_position = tl.load(rows_ptr + tl.load(batch_ptr)), end, end
        if WINDOW > 0:  # only the member at the lowest position is sure to hold all the pages
            rows = tl.load(rows_ptr + tokens, used, row)
            q_positions = tl.load(computed_ptr + rows).to(tl.int32)
            min_position = tl.min(q_positions)
            row = tl.max(tl.where(q_positions == min_position, rows, 0))
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        at = tokens * token_stride + heads * HEAD_DIM + dims
        queries = tl.load(queries_ptr + at, used & (dims < HEAD_DIM), 0.0)
        m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
        m_i, l_i, acc = attend_to_keys(
            queries, m_i, l_i, acc,
            keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM,
            page_table_ptr + row * table_stride, first, end, end - 1, q_positions, min_position,
            SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N,
            INVARIANT,
        )  # fmt: skip
        partials = tl.load(batch_ptr + 2 * (q_rows // GROUP) + 1, used, 0) + tl.load(split_ptr + 4)
        partial_at = partials * (KV_HEADS * GROUP) + heads
        if INVARIANT:
            store_state(partials_ptr, lse_ptr, partial_at, used, (m_i, l_i, acc), HEAD_DIM)
        else:
            store_partial(partials_ptr, lse_ptr, partial_at, used, m_i, l_i, acc, HEAD_DIM)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def attend_unique(
    queries_ptr: tl.tensor,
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
    """Attend to one split of a sequence's unique keys. With `arrivals_ptr`, also merge."""
    kv_head = tl.program_id(0) % KV_HEADS
    split_ptr = splits_ptr + tl.program_id(0) // KV_HEADS * _SPLIT_FIELDS
    sequence, first, end = tl.load(split_ptr), tl.load(split_ptr + 1), tl.load(split_ptr + 2)
    partial, first_partial = tl.load(split_ptr + 3), tl.load(split_ptr + 4)
    partial_count, unique_count = tl.load(split_ptr + 5), tl.load(split_ptr + 6)
    skipped = tl.load(split_ptr + 7)
    if partial_count == 0:
        pdl_wait(PDL)
        return
    row, is_last = tl.load(rows_ptr + sequence), end == _OPEN_END
    position = tl.load(computed_ptr + row).to(tl.int32)
    if WINDOW > 0:
        skipped = tl.maximum(skipped, first_visible(position, WINDOW, CHUNKED))
    first, end = first + skipped, tl.minimum(end, position + QUERIES - skipped) + skipped
    m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
    if sinks_ptr is not None:  # they count once, in the last split
        m_sinks, l_sinks = load_sinks(sinks_ptr, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP)
        m_i, l_i = tl.where(is_last, m_sinks, m_i), tl.where(is_last, l_sinks, l_i)
    pdl_wait(PDL)

    q_rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    at, last_seen, q_positions = (kv_head * GROUP + q_rows) * HEAD_DIM, end - 1, position
    if QUERIES > 1:
        at = q_rows // GROUP * token_stride + (kv_head * GROUP + q_rows % GROUP) * HEAD_DIM
        q_positions = position + q_rows // GROUP
        last_seen = tl.minimum(q_positions, last_seen)
    queries_ptr += sequence * QUERIES * token_stride
    queries = tl.load(queries_ptr + at + dims, (q_rows < QUERIES * GROUP) & (dims < HEAD_DIM), 0.0)
    m_i, l_i, acc = attend_to_keys(
        queries, m_i, l_i, acc, keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM,
        page_table_ptr + row * table_stride, first, end, last_seen, q_positions, position,
        SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N, INVARIANT,
    )  # fmt: skip
    store_split(
        m_i, l_i, acc, out_ptr, partials_ptr, lse_ptr, sequence, kv_head, partial, partial_count,
        QUERIES, KV_HEADS, GROUP, HEAD_DIM,
    )  # fmt: skip
    if arrivals_ptr is not None:  # noqa: SIM102 (only this test is made at compile time)
        if partial_count > 1:
            merge_if_last(
                out_ptr, partials_ptr, lse_ptr, arrivals_ptr, sequence, kv_head,
                first_partial, partial_count, unique_count,
                QUERIES, KV_HEADS, GROUP, HEAD_DIM, BLOCK_GROUP, BLOCK_DIM,
            )  # fmt: skip


@triton.jit
def merge_planned(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MERGE_PARTIALS: tl.constexpr,
    MERGE_DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the partials of both kernels."""
    ranges_ptr += 2 * tl.program_id(2)
    merge_slice(
        out_ptr, partials_ptr, lse_ptr, tl.load(ranges_ptr), tl.load(ranges_ptr + 1),
        QUERIES, KV_HEADS, GROUP, HEAD_DIM, MERGE_PARTIALS, MERGE_DIMS, PDL,
    )  # fmt: skip
