"""The prefill kernel for any GPU, and the merge of partials. `planning` defines their tasks."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.prefill.tasks import (
    read_task,
    split_keys,
    split_segments,
)
from outrider_kernels.attention.flashdecoding.segments import (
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


@triton.jit(do_not_specialize=["rows_ptr", "query_starts_ptr", "seen_ptr", "table_stride"])
def attend_prefill(
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sinks_ptr: tl.tensor | None,
    plan_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    seen_ptr: tl.tensor | None,
    G: tl.constexpr,
) -> None:
    """A program takes one run of a task, or more if a graph's fixed grid is too small."""
    PARTS: tl.constexpr = G.PARTS
    for run in range(tl.program_id(0), tl.load(plan_ptr) * G.KV_HEADS * PARTS, tl.num_programs(0)):
        kv_head, first_column = run // PARTS % G.KV_HEADS, run % PARTS * G.BLOCK_V
        sequence, first_q_row, split, splits, partial, query_start, query_count = read_task(
            plan_ptr, query_starts_ptr, run // (G.KV_HEADS * PARTS)
        )
        row = tl.load(rows_ptr + sequence)
        computed = tl.load(computed_ptr + row).to(tl.int32)

        q_rows, dims = tl.arange(0, G.BLOCK_M)[:, None], tl.arange(0, G.BLOCK_DIM)[None, :]
        tokens = (first_q_row + q_rows) // G.GROUP
        heads = kv_head * G.GROUP + (first_q_row + q_rows) % G.GROUP
        inside = (tokens < query_count) & (dims < G.HEAD_DIM)
        at = (query_start + tokens) * query_stride + heads * G.HEAD_DIM + dims
        queries = tl.load(queries_ptr + at, inside, 0.0)

        end = computed + tl.minimum((first_q_row + G.BLOCK_M - 1) // G.GROUP + 1, query_count)
        last_seen = computed + tokens
        if seen_ptr is not None:
            last_seen = tl.load(seen_ptr + query_start + tokens, tokens < query_count, 0)
            last_seen = last_seen.to(tl.int32)
            end = tl.max(last_seen) + 1
        min_position = computed + first_q_row // G.GROUP
        first = first_visible(min_position, G.WINDOW, G.CHUNKED) // G.BLOCK_N * G.BLOCK_N
        if G.SEGMENT:
            first, end = split_segments(first, end, split, splits, G)
        else:
            first, end = split_keys(first, end, split, splits, G.BLOCK_N)
        m_i, l_i, acc = init_softmax(G.BLOCK_M, G.BLOCK_V)
        if sinks_ptr is not None:
            m_sinks, l_sinks = load_sinks(sinks_ptr, tl.reshape(heads, [G.BLOCK_M]))
            m_i, l_i = tl.where(split == 0, m_sinks, m_i), tl.where(split == 0, l_sinks, l_i)
        cache = (
            keys_ptr + kv_head * G.HEAD_DIM,
            values_ptr + kv_head * G.VALUE_DIM + first_column,
            page_table_ptr + row * table_stride,
        )
        mask = (last_seen, computed + tokens, min_position)
        if G.SEGMENT:
            for start in range(first // G.SEGMENT * G.SEGMENT, end, G.SEGMENT):
                keys = (tl.maximum(start, first), tl.minimum(start + G.SEGMENT, end))
                state = _attend(queries, init_softmax(G.BLOCK_M, G.BLOCK_V), cache, keys, mask, G)
                m_i, l_i, acc = fold((m_i, l_i, acc), state)
        else:
            m_i, l_i, acc = _attend(queries, (m_i, l_i, acc), cache, (first, end), mask, G)
        columns = first_column + tl.arange(0, G.BLOCK_V)[None, :]
        stored = (tokens < query_count) & (columns < G.VALUE_DIM)
        if splits == 1:
            out_rows = (query_start + tokens) * G.KV_HEADS * G.GROUP + heads
            result = normalized((m_i, l_i, acc)) if G.SEGMENT else acc / l_i[:, None]
            tl.store(out_ptr + out_rows * G.VALUE_DIM + columns, result, stored)
        elif G.SEGMENT:
            store_state(
                partials_ptr, lse_ptr, (partial * G.KV_HEADS + kv_head) * G.BLOCK_M + q_rows,
                tokens < query_count, (m_i, l_i, acc), G.VALUE_DIM, first_column,
            )  # fmt: skip
        else:
            l_i = tl.maximum(l_i, 1e-30)  # a row may see none of a split
            partial_at = (partial * G.KV_HEADS + kv_head) * G.BLOCK_M + q_rows
            tl.store(partials_ptr + partial_at * G.VALUE_DIM + columns, acc / l_i[:, None], stored)
            tl.store(lse_ptr + partial_at, (m_i + tl.log2(l_i))[:, None])


@triton.jit
def _attend(
    queries: tl.tensor,
    state: tl.tuple,
    cache: tl.tuple,
    keys: tl.tuple,
    mask: tl.tuple,
    G: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    m_i, l_i, acc = attend_to_keys(
        queries, state[0], state[1], state[2], cache[0], cache[1], cache[2], keys[0], keys[1],
        mask[0], mask[1], mask[2], G.SCALE_LOG2, G.CAP_LOG2, G.WINDOW, G.CHUNKED, G.KV_HEADS,
        G.HEAD_DIM, G.PAGE_TOKENS, G.BLOCK_N, G.INVARIANT, G.VALUE_DIM,
    )  # fmt: skip
    return m_i, l_i, acc


@triton.jit(do_not_specialize=["query_starts_ptr"])
def merge_prefill(
    plan_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    G: tl.constexpr,
) -> None:
    """Merge each split block's partials, a few rows at a time."""
    COLUMNS: tl.constexpr = G.BLOCK_V * G.PARTS
    ROWS: tl.constexpr = min(2048 // COLUMNS, 16)
    RUNS: tl.constexpr = G.KV_HEADS * G.BLOCK_M // ROWS
    for run in range(tl.program_id(0), tl.load(plan_ptr + 1) * RUNS, tl.num_programs(0)):
        _, first_q_row, _, splits, first_partial, query_start, query_count = read_task(
            plan_ptr, query_starts_ptr, tl.load(plan_ptr) + run // RUNS
        )
        partial_rows = run % RUNS * ROWS + tl.arange(0, ROWS)[:, None]
        kv_head, q_rows = partial_rows // G.BLOCK_M, first_q_row + partial_rows % G.BLOCK_M
        tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
        dims = tl.arange(0, COLUMNS)[None, :]
        inside = (tokens < query_count) & (dims < G.VALUE_DIM)
        m_i = tl.full([ROWS, 1], -1e30, tl.float32)
        l_i, merged = tl.zeros_like(m_i), tl.full([ROWS, COLUMNS], 0, tl.float32)
        for partial in tl.range(first_partial, first_partial + splits, num_stages=4):
            at = partial * (G.KV_HEADS * G.BLOCK_M) + partial_rows
            lse = tl.load(lse_ptr + at)
            values = tl.load(partials_ptr + at * G.VALUE_DIM + dims, inside, 0.0)
            m_new = tl.maximum(m_i, lse)
            weights, rescale = tl.exp2(lse - m_new), tl.exp2(m_i - m_new)
            l_i, merged = l_i * rescale + weights, merged * rescale + values * weights
            m_i = m_new
        out_at = ((query_start + tokens) * G.KV_HEADS * G.GROUP + heads) * G.VALUE_DIM + dims
        tl.store(out_ptr + out_at, merged / l_i, inside)


@triton.jit(do_not_specialize=["query_starts_ptr"])
def fold_prefill(
    plan_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    G: tl.constexpr,
) -> None:
    """`merge_prefill`, for the partials of `segments`."""
    COLUMNS: tl.constexpr = G.BLOCK_V * G.PARTS
    ROWS: tl.constexpr = min(1024 // COLUMNS, 16)
    RUNS: tl.constexpr = G.KV_HEADS * G.BLOCK_M // ROWS
    for run in range(tl.program_id(0), tl.load(plan_ptr + 1) * RUNS, tl.num_programs(0)):
        _, first_q_row, _, splits, first_partial, query_start, query_count = read_task(
            plan_ptr, query_starts_ptr, tl.load(plan_ptr) + run // RUNS
        )
        partial_rows = run % RUNS * ROWS + tl.arange(0, ROWS)
        kv_head, q_rows = partial_rows // G.BLOCK_M, first_q_row + partial_rows % G.BLOCK_M
        tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
        total = fold_partials(
            init_softmax(ROWS, COLUMNS), partials_ptr, stats_ptr,
            first_partial * (G.KV_HEADS * G.BLOCK_M) + partial_rows, tokens < query_count, splits,
            G.KV_HEADS * G.BLOCK_M, G.VALUE_DIM, 8,
        )  # fmt: skip
        out_rows = ((query_start + tokens) * G.KV_HEADS * G.GROUP + heads)[:, None]
        dims = tl.arange(0, COLUMNS)[None, :]
        inside = (tokens < query_count)[:, None] & (dims < G.VALUE_DIM)
        tl.store(out_ptr + out_rows * G.VALUE_DIM + dims, normalized(total), inside)
