"""Prefill attention in Triton, for chunks of prompts."""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, SequenceBatch
from outrider_kernels.attention.flashdecoding.tiles import (
    attend_to_keys,
    constants,
    first_visible,
    init_softmax,
    load_sinks,
    wide_tiling,
)


class Prefill:
    """A program takes one block of one sequence's queries, for one KV head."""

    def __init__(self, spec: AttentionSpec, graph_tokens: int | None) -> None:
        self._spec = spec
        self._graph_tokens = graph_tokens
        self._constants = constants(spec, wide_tiling(spec))

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        max_queries = self._graph_tokens or int(sequences.query_counts.max())
        blocks = triton.cdiv(max_queries * self._constants["GROUP"], self._constants["BLOCK_M"])
        self._grid = (blocks * self._spec.kv_heads, len(sequences.rows))

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        sequences = self._sequences
        _prefill[self._grid](
            queries,
            cache[0],
            cache[1],
            out,
            sequences.page_table,
            sequences.computed_tokens,
            sequences.rows,
            sequences.query_starts,
            sequences.last_seen,
            sinks,
            queries.stride(0),
            sequences.page_table.stride(0),
            **self._constants,
        )


@triton.jit(do_not_specialize=["rows_ptr", "query_starts_ptr", "seen_ptr", "table_stride"])
def _prefill(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    seen_ptr: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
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
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    first_q_row = tl.program_id(0) // KV_HEADS * BLOCK_M
    sequence = tl.program_id(1)
    query_start = tl.load(query_starts_ptr + sequence)
    query_count = (tl.load(query_starts_ptr + sequence + 1) - query_start).to(tl.int32)
    if first_q_row >= query_count * GROUP:
        return
    row = tl.load(rows_ptr + sequence)
    computed = tl.load(computed_ptr + row).to(tl.int32)

    q_rows = first_q_row + tl.arange(0, BLOCK_M)[:, None]
    tokens, heads = q_rows // GROUP, kv_head * GROUP + q_rows % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (tokens < query_count) & (dims < HEAD_DIM)
    at = (query_start + tokens) * query_stride + heads * HEAD_DIM + dims
    queries = tl.load(queries_ptr + at, inside, 0.0)

    end = computed + tl.minimum((first_q_row + BLOCK_M - 1) // GROUP + 1, query_count)
    last_seen = computed + tokens
    if seen_ptr is not None:
        last_seen = tl.load(seen_ptr + query_start + tokens, tokens < query_count, 0).to(tl.int32)
        end = tl.max(last_seen) + 1
    min_position = computed + first_q_row // GROUP
    first = first_visible(min_position, WINDOW, CHUNKED) // BLOCK_N * BLOCK_N
    m_i, l_i, acc = init_softmax(BLOCK_M, BLOCK_DIM)
    if sinks_ptr is not None:
        m_i, l_i = load_sinks(sinks_ptr, tl.reshape(heads, [BLOCK_M]))
    m_i, l_i, acc = attend_to_keys(
        queries, m_i, l_i, acc,
        keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM,
        page_table_ptr + row * table_stride, first, end,
        last_seen, computed + tokens, min_position,
        SCALE_LOG2, CAP_LOG2, WINDOW, CHUNKED, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_N,
        INVARIANT,
    )  # fmt: skip
    at = ((query_start + tokens) * KV_HEADS * GROUP + heads) * HEAD_DIM + dims
    tl.store(out_ptr + at, acc / l_i[:, None], inside)
