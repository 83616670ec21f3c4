"""Our Triton attention. It reads lengths on the device, so it needs no plan on the host.

One kernel serves prefill and decode. A program takes the query heads that share a KV head, for
a block of one sequence's tokens. Decode has too few such blocks to fill a GPU, so there each
sequence's KV is also split among programs, and a second kernel merges their parts.
"""

import math
from typing import ClassVar, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention.base import Attention, Geometry, Sequences

_PROGRAMS_TO_FILL_A_GPU = 512
_MAX_SPLITS = 32


class _Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    max_splits: int


class FlashDecodingBackend:
    name: ClassVar[str] = "flashdecoding"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        # Wide heads take smaller tiles, to fit in shared memory.
        head_bytes = geometry.head_dim * geometry.dtype.itemsize
        self._shrink = triton.next_power_of_2(triton.cdiv(head_bytes, 256))

    def prefill(self) -> Attention:
        tiling = _Tiling(128 // self._shrink, 64 // self._shrink, warps=8, max_splits=1)
        return _FlashAttention(self._geometry, tiling)

    def decode(self, graph_rows: int | None = None) -> Attention:
        tiling = _Tiling(16, 64 // self._shrink, warps=4, max_splits=_MAX_SPLITS)
        return _FlashAttention(self._geometry, tiling)


class _FlashAttention:
    def __init__(self, geometry: Geometry, tiling: _Tiling) -> None:
        self._geometry = geometry
        self._tiling = tiling

    def plan(self, sequences: Sequences) -> None:
        self._sequences = sequences
        self._max_queries = int(sequences.query_counts.max())

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        geometry, tiling, sequences = self._geometry, self._tiling, self._sequences
        tokens, heads, head_dim = queries.shape
        group = heads // geometry.kv_heads
        programs = triton.cdiv(self._max_queries * group, tiling.queries) * geometry.kv_heads
        count = len(sequences.rows)
        splits = min(triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, programs * count), tiling.max_splits)
        parts, log_totals = out, None
        if splits > 1:
            parts = out.new_empty((tokens, heads, splits, head_dim), dtype=torch.float32)
            log_totals = parts.new_empty(tokens, heads, splits)
        block_dim = max(triton.next_power_of_2(head_dim), 16)
        _attend[(programs * splits, count)](
            queries,
            cache[0],
            cache[1],
            parts,
            log_totals,
            sequences.page_table,
            sequences.computed_tokens,
            sequences.rows,
            sequences.query_starts,
            queries.stride(0),
            sequences.page_table.stride(0),
            geometry.scale * math.log2(math.e),
            splits,
            KV_HEADS=geometry.kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PAGE_TOKENS=geometry.page_tokens,
            BLOCK_QUERIES=tiling.queries,
            BLOCK_KEYS=tiling.keys,
            BLOCK_DIM=block_dim,
            num_warps=tiling.warps,
        )
        if splits > 1:
            _merge[(tokens * heads,)](
                parts, log_totals, out, splits, head_dim, _MAX_SPLITS, block_dim
            )


@triton.jit(do_not_specialize=["splits"])
def _attend(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    query_stride: tl.tensor,
    table_stride: tl.tensor,
    scale_log2: tl.tensor,
    splits: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(0) // KV_HEADS % splits
    first_lane = tl.program_id(0) // KV_HEADS // splits * BLOCK_QUERIES
    sequence = tl.program_id(1)
    query_start = tl.load(query_starts_ptr + sequence)
    query_count = (tl.load(query_starts_ptr + sequence + 1) - query_start).to(tl.int32)
    if first_lane >= query_count * GROUP:
        return
    row = tl.load(rows_ptr + sequence)
    computed = tl.load(computed_ptr + row).to(tl.int32)

    lanes = first_lane + tl.arange(0, BLOCK_QUERIES)  # a lane is one head of one token
    tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (tokens < query_count)[:, None] & (dims < HEAD_DIM)
    offsets = (query_start + tokens) * query_stride + heads * HEAD_DIM
    queries = tl.load(queries_ptr + offsets[:, None] + dims, inside, 0.0)

    kv_count = computed + tl.minimum((first_lane + BLOCK_QUERIES - 1) // GROUP + 1, query_count)
    share = tl.cdiv(kv_count, splits * BLOCK_KEYS) * BLOCK_KEYS
    end = tl.minimum((split + 1) * share, kv_count)
    peak = tl.full([BLOCK_QUERIES], -1e30, tl.float32)
    total = tl.zeros([BLOCK_QUERIES], tl.float32)
    attended = tl.zeros([BLOCK_QUERIES, BLOCK_DIM], tl.float32)
    for start in range(split * share, end, BLOCK_KEYS):
        positions = start + tl.arange(0, BLOCK_KEYS)
        written = positions < end
        pages = tl.load(page_table_ptr + row * table_stride + positions // PAGE_TOKENS, written, 0)
        slots = pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS
        at = (slots[:, None] * KV_HEADS + kv_head) * HEAD_DIM + dims
        keys = tl.load(keys_ptr + at, written[:, None] & (dims < HEAD_DIM), 0.0)
        values = tl.load(values_ptr + at, written[:, None] & (dims < HEAD_DIM), 0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale_log2
        scores = tl.where(positions[None, :] <= computed + tokens[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        attended = tl.dot(
            weights.to(values.dtype), values, attended * fade[:, None], input_precision="ieee"
        )
        peak = new_peak

    total = tl.maximum(total, 1e-30)  # a split may hold nothing that its query sees
    part = ((query_start + tokens) * KV_HEADS * GROUP + heads) * splits + split
    tl.store(parts_ptr + part[:, None] * HEAD_DIM + dims, attended / total[:, None], inside)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + part, peak + tl.log2(total), tokens < query_count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64)
    used = tl.arange(0, BLOCK_SPLITS) < splits
    part = lane * splits + tl.arange(0, BLOCK_SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    log_totals = tl.load(log_totals_ptr + part, used, float("-inf"))
    weights = tl.exp2(log_totals - tl.max(log_totals))
    inside = used[:, None] & (dims < HEAD_DIM)[None, :]
    parts = tl.load(parts_ptr + part[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + lane * HEAD_DIM + dims, merged, dims < HEAD_DIM)
