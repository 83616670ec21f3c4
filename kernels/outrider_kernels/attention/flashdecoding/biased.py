"""Paged attention with a bias by relative position, in Triton.

It is for T5's decoder, whose sequences are short and are prefilled only after a preemption. So a
program is one head of one token, without KV splits or tensor cores, and is batch-invariant.
"""

import math
from typing import ClassVar

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention.base import (
    AttentionImpl,
    AttentionSpec,
    BiasedAttention,
    SequenceBatch,
)
from outrider_kernels.attention.flashdecoding.tiles import first_visible
from outrider_kernels.attention.relative_bias import describe_bias
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.transfer import StaticBuffer

_LOG2_E = tl.constexpr(math.log2(math.e))
_SEARCH_BLOCK = tl.constexpr(256)


class BiasedBackend:
    """`flashdecoding` for a spec with `has_relative_bias`."""

    name: ClassVar[str] = "flashdecoding"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._spec = spec
        self.fast_paths = fast_paths | {FastPath.TRITON_DECODE}

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        return TritonBiasedAttention(self._spec)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        return TritonBiasedAttention(self._spec)


class TritonBiasedAttention(BiasedAttention):
    """It writes only the tokens of its planned sequences."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._sequence_count = StaticBuffer(1, torch.int32, spec.device)

    def plan(self, sequences: SequenceBatch) -> None:
        assert sequences.last_seen is None, "it is only causal"
        self._sequences = sequences
        self._sequence_count.write(np.array([len(sequences.kv_counts)], np.int32))

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        raise TypeError("attention with a relative bias needs its table")

    def run_biased(self, queries: Tensor, cache: Tensor, out: Tensor, bias: Tensor) -> None:
        spec, sequences, table = self._spec, self._sequences, self._sequences.page_table
        block_dim = triton.next_power_of_2(spec.head_dim)
        _attend[(len(queries), spec.query_heads)](
            *(queries, queries.stride(0), cache[0], cache[1], out, table, table.stride(0)),
            *(sequences.computed_tokens, sequences.rows, sequences.query_starts),
            *(self._sequence_count.tensor, *describe_bias(bias, spec.query_heads)),
            SCALE_LOG2=spec.scale * math.log2(math.e),
            WINDOW=spec.window or 0,
            CHUNKED=spec.chunked,
            HEADS=spec.query_heads,
            KV_HEADS=spec.kv_heads,
            HEAD_DIM=spec.head_dim,
            PAGE_TOKENS=spec.page_tokens,
            BLOCK_N=min(4096 // block_dim, 64),
            BLOCK_DIM=block_dim,
        )


@triton.jit
def count_below(values_ptr: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many of the first `count` values are under `limit`."""
    found = tl.zeros([_SEARCH_BLOCK], tl.int32)
    for first in range(0, count, _SEARCH_BLOCK):
        at = first + tl.arange(0, _SEARCH_BLOCK)
        found += ((tl.load(values_ptr + at, at < count, 0) < limit) & (at < count)).to(tl.int32)
    return tl.sum(found)


@triton.jit
def load_bias(
    bias_ptr: tl.tensor, head: tl.tensor, offsets: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    """`relative_bias` for one head, in base 2."""
    clamped = tl.minimum(tl.maximum(offsets, -REACH), REACH)
    return tl.load(bias_ptr + head * (2 * REACH + 1) + REACH + clamped) * _LOG2_E


@triton.jit(do_not_specialize_on_alignment=["rows_ptr", "query_starts_ptr"])
def _attend(
    queries_ptr: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_ptr: tl.tensor,
    TABLE_STRIDE: tl.constexpr,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    sequence_count_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    REACH: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence_count = tl.load(sequence_count_ptr)
    sequence = count_below(query_starts_ptr, sequence_count + 1, token + 1) - 1
    if (sequence < 0) | (sequence >= sequence_count):
        return
    row = tl.load(rows_ptr + sequence)
    position = tl.load(computed_ptr + row) + token - tl.load(query_starts_ptr + sequence)
    position = position.to(tl.int32)
    dims = tl.arange(0, BLOCK_DIM)
    query_ptr = queries_ptr + token * QUERY_STRIDE + head * HEAD_DIM
    query = tl.load(query_ptr + dims, dims < HEAD_DIM, 0.0).to(tl.float32) * SCALE_LOG2
    m_i, l_i = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32)
    acc = tl.zeros([BLOCK_DIM], tl.float32)
    for start in range(first_visible(position, WINDOW, CHUNKED), position + 1, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        seen = positions <= position
        pages = tl.load(table_ptr + row * TABLE_STRIDE + positions // PAGE_TOKENS, seen, 0)
        slots = pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        at = (slots[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * HEAD_DIM + dims[None, :]
        inside = seen[:, None] & (dims[None, :] < HEAD_DIM)
        keys = tl.load(keys_ptr + at, inside, 0.0).to(tl.float32)
        values = tl.load(values_ptr + at, inside, 0.0).to(tl.float32)
        scores = tl.sum(keys * query[None, :], 1)
        scores += load_bias(bias_ptr, head, positions - position, REACH)
        scores = tl.where(seen, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores))
        weights, rescale = tl.exp2(scores - m_new), tl.exp2(m_i - m_new)
        acc = acc * rescale + tl.sum(weights[:, None] * values, 0)
        m_i, l_i = m_new, l_i * rescale + tl.sum(weights)
    tl.store(out_ptr + (token * HEADS + head) * HEAD_DIM + dims, acc / l_i, dims < HEAD_DIM)
