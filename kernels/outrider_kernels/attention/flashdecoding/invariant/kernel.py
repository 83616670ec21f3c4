"""The batch-invariant decode kernel. `planning` defines its tasks, and `segments` its sums."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import store_out
from outrider_kernels.attention.flashdecoding.planning import SPLIT_FIELDS
from outrider_kernels.attention.flashdecoding.segments import (
    first_trailing,
    fold,
    fold_partials,
    normalized,
    store_state,
)
from outrider_kernels.attention.flashdecoding.tiles import (
    attend_to_keys,
    first_visible,
    init_softmax,
    load_sinks,
)
from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.prefetch import prefetch_rows

_SPLIT_FIELDS = tl.constexpr(SPLIT_FIELDS)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr", "prefetching_programs"])
def attend_segments(
    queries_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    tasks_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    prefetching_programs: tl.tensor,
    QUERIES: tl.constexpr,
    SEGMENT: tl.constexpr,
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
    """One task, for one KV head. Of a sequence's several tasks, the last to finish folds them."""
    Q_ROWS: tl.constexpr = QUERIES * GROUP
    PARTIAL_ROWS: tl.constexpr = KV_HEADS * Q_ROWS
    AT_ONCE: tl.constexpr = min(max(4096 // (BLOCK_GROUP * BLOCK_DIM), 1), 8)
    kv_head = tl.program_id(0) % KV_HEADS
    task_ptr = tasks_ptr + tl.program_id(0) // KV_HEADS * _SPLIT_FIELDS
    sequence, begin, stop = tl.load(task_ptr), tl.load(task_ptr + 1), tl.load(task_ptr + 2)
    trailing, task_count = tl.load(task_ptr + 3), tl.load(task_ptr + 4)
    first_partial, shared_count = tl.load(task_ptr + 5), tl.load(task_ptr + 6)
    first = tl.load(task_ptr + 7)
    if task_count == 0:
        if tl.program_id(0) == 0:  # one is enough to make the next kernel wait
            pdl_wait(PDL)
        return
    row, leads = tl.load(rows_ptr + sequence), begin < 0
    position = tl.load(computed_ptr + row).to(tl.int32)
    if WINDOW > 0:
        first = tl.maximum(first, first_visible(position, WINDOW, CHUNKED) // BLOCK_N * BLOCK_N)
    origin = first_trailing(first, position + QUERIES, trailing, SEGMENT)
    first = tl.where(leads, first, origin + begin * SEGMENT)
    end = tl.minimum(origin + stop * SEGMENT, position + QUERIES)
    keys_ptr += kv_head * HEAD_DIM
    values_ptr += kv_head * HEAD_DIM
    pages_ptr = page_table_ptr + row * table_stride
    if PDL:  # noqa: SIM102 (only this test is made at compile time)
        if (tl.program_id(0) < prefetching_programs) & (first < end):
            positions = tl.minimum(first + tl.arange(0, SEGMENT), end - 1)
            positions = tl.maximum(positions, first_visible(position, WINDOW, CHUNKED))
            pages = tl.load(pages_ptr + positions // PAGE_TOKENS).to(tl.int64)
            slots_at = (pages * PAGE_TOKENS + positions % PAGE_TOKENS) * (KV_HEADS * HEAD_DIM)
            prefetch_rows(keys_ptr + slots_at, HEAD_DIM)
            prefetch_rows(values_ptr + slots_at, HEAD_DIM)
    pdl_wait(PDL)

    q_rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    at = q_rows // GROUP * token_stride + (kv_head * GROUP + q_rows % GROUP) * HEAD_DIM
    queries_ptr += sequence * QUERIES * token_stride
    queries = tl.load(queries_ptr + at + dims, (q_rows < Q_ROWS) & (dims < HEAD_DIM), 0.0)
    q_positions = position
    if QUERIES > 1:
        q_positions = position + q_rows // GROUP

    # Partials are read without the rows that only pad a matrix instruction.
    few_rows = tl.arange(0, BLOCK_GROUP)
    m_i, l_i, acc = init_softmax(BLOCK_GROUP, BLOCK_DIM)
    if sinks_ptr is not None:
        m_i, l_i = load_sinks(sinks_ptr, kv_head * GROUP + few_rows % GROUP)
    shared_at = first_partial * PARTIAL_ROWS + kv_head * Q_ROWS
    m_i, l_i, acc = fold_partials(
        (m_i, l_i, acc), partials_ptr, stats_ptr, shared_at + few_rows, few_rows < Q_ROWS,
        tl.where(leads, shared_count, 0), PARTIAL_ROWS, HEAD_DIM, AT_ONCE,
    )  # fmt: skip
    total = (
        tl.reshape(_padded(m_i[:, None], BLOCK_M), [BLOCK_M]),
        tl.reshape(_padded(l_i[:, None], BLOCK_M), [BLOCK_M]),
        _padded(acc, BLOCK_M),
    )

    own_at = shared_at + shared_count * PARTIAL_ROWS
    for start in range(first // SEGMENT * SEGMENT, end, SEGMENT):
        m_new, l_new, acc_new = init_softmax(BLOCK_M, BLOCK_DIM)
        segment_end = tl.minimum(start + SEGMENT, end)
        state = attend_to_keys(
            queries, m_new, l_new, acc_new, keys_ptr, values_ptr, pages_ptr,
            tl.maximum(start, first), segment_end, q_positions, q_positions, position,
            SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N,
            INVARIANT,
        )  # fmt: skip
        if leads:
            total = fold(total, state)
        else:
            rows_at = own_at + (1 + (start - origin) // SEGMENT) * PARTIAL_ROWS + q_rows
            store_state(partials_ptr, stats_ptr, rows_at, q_rows < Q_ROWS, state, HEAD_DIM)

    if task_count == 1:
        store_out(out_ptr, normalized(total), sequence, kv_head, QUERIES, KV_HEADS, GROUP, HEAD_DIM)
        return
    if leads:
        store_state(partials_ptr, stats_ptr, own_at + q_rows, q_rows < Q_ROWS, total, HEAD_DIM)
    tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
    arrivals_ptr += sequence * KV_HEADS + kv_head
    if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == task_count - 1:
        tl.store(arrivals_ptr, 0)
        merged = fold_partials(
            init_softmax(BLOCK_GROUP, BLOCK_DIM), partials_ptr, stats_ptr, own_at + few_rows,
            few_rows < Q_ROWS, (position + QUERIES - origin + 2 * SEGMENT - 1) // SEGMENT,
            PARTIAL_ROWS, HEAD_DIM, AT_ONCE,
        )  # fmt: skip
        store_out(
            out_ptr, normalized(merged), sequence, kv_head, QUERIES, KV_HEADS, GROUP, HEAD_DIM
        )


@triton.jit
def _padded(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """With its rows repeated until there are `ROWS`."""
    copies = tl.broadcast_to(tile[None], [ROWS // tile.shape[0], tile.shape[0], tile.shape[1]])
    return tl.reshape(copies, [ROWS, tile.shape[1]])
