"""Decode attention, for a few queries a sequence: plans the KV splits and launches the kernels."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, FusedRopeAttention, SequenceBatch
from outrider_kernels.attention.flashdecoding.decode_kernels import attend_shared, attend_unique
from outrider_kernels.attention.flashdecoding.planning import SPLIT_FIELDS, SplitBudget, plan_splits
from outrider_kernels.attention.flashdecoding.tiles import (
    constants,
    multiprocessors,
    narrow_tiling,
    takes_large_decode_tiles,
    wide_tiling,
)
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.norm_rope.reference import QKNorm
from outrider_kernels.transfer import StaticBuffer

MAX_FUSED_ROPE_ROWS = 2  # with more, the larger kernel costs more than the launch that it saves
_MIN_SAVED_BYTES = 48 << 20  # of one layer's KV; for less, the extra kernel and merge cost more


def budget_for(spec: AttentionSpec, rows: int) -> SplitBudget:
    programs = multiprocessors(spec.device)
    group = spec.query_heads // spec.kv_heads
    key_bytes = 2 * spec.kv_heads * spec.head_dim * (spec.fp8_cache or spec.dtype).itemsize
    per_multiprocessor = 2 if rows == 1 else 6
    if takes_large_decode_tiles(spec) and rows <= 32:  # fewer such programs fit on an SM
        per_multiprocessor = 1 if rows == 1 else 2
    unique_splits = max(per_multiprocessor * programs // spec.kv_heads, 1)
    return SplitBudget(
        unique_splits=0 if spec.invariant else unique_splits,  # unsplit, as in a prefill
        min_unique_keys=64,
        shared_splits=max(programs // spec.kv_heads, 1),
        min_shared_keys=256,
        members_per_split=wide_tiling(spec).block_m // group,
        min_saved_keys=_MIN_SAVED_BYTES // key_bytes,
    )


class Decode:
    """Split-KV decode. A plan may have fewer sequences than `graph_rows`, even none."""

    def __init__(
        self, spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int | None, queries: int = 1
    ) -> None:
        self._spec = spec
        self._queries = queries
        self._cascade = FastPath.SHARED_PREFIX in fast_paths and queries == 1 and not spec.window
        self._graph_rows = graph_rows
        options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(spec, narrow_tiling(spec, queries)) | options
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(queries * self._narrow["GROUP"])
        self._wide = constants(spec, wide_tiling(spec)) | options
        self._programs = multiprocessors(spec.device)
        if spec.invariant and graph_rows and graph_rows * spec.kv_heads <= self._programs:
            # Each program has an SM to itself and all of a row's keys, so pipeline deeper.
            self._narrow["num_stages"] = self._wide["num_stages"]
        self._reserve(graph_rows or 1)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        if self._graph_rows is None and len(sequences.kv_counts) > self._rows:
            self._reserve(len(sequences.kv_counts))
        seen_by_all = sequences.kv_counts - (self._queries - 1)  # every split must have such a key
        if self._spec.window:  # splits count from the window's start, which the device finds
            seen_by_all = np.minimum(seen_by_all, self._spec.window)
        splits = plan_splits(seen_by_all, sequences.shared if self._cascade else (), self._budget)
        table = np.zeros(len(self._table.tensor), np.int32)
        table[0] = len(splits.shared)
        for start, rows in zip(self._starts, splits, strict=True):
            table[start : start + rows.size] = rows.ravel()
        self._table.write(table)
        # In a graph the grid is fixed, and the programs beyond this plan's splits exit at once.
        limit = self._budget.max_unique_splits(self._rows)
        self._unique_count = len(splits.unique) if self._graph_rows is None else limit

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        common = self._common_arguments(queries, cache)
        if self._cascade:
            attend_shared[(self._programs,)](
                *common, self._table.tensor, self._shared, self._members, **self._wide
            )
        self._attend_unique(*common, out=out, sinks=sinks, rope=None)

    def _reserve(self, rows: int) -> None:
        spec, device = self._spec, self._spec.device
        self._rows = rows
        self._budget = budget = budget_for(spec, rows)
        # The number of shared splits, then the three arrays of `KVSplits`. All go in one copy.
        row_counts = [1, budget.max_unique_splits(rows), budget.max_shared_splits(rows)]
        self._starts = (np.cumsum(row_counts) * SPLIT_FIELDS).tolist()
        self._table = StaticBuffer(self._starts[-1] + 2 * rows, torch.int32, device)
        self._unique, self._shared, self._members = (self._table.tensor[at:] for at in self._starts)
        self._arrivals = torch.zeros(rows, spec.kv_heads, dtype=torch.int32, device=device)

    def _common_arguments(self, heads: Tensor, cache: Tensor) -> tuple[object, ...]:
        spec, table = self._spec, self._sequences.page_table
        shape = (self._budget.max_partials(self._rows), self._queries * spec.query_heads)
        partials = heads.new_empty((*shape, spec.head_dim), dtype=torch.float32)
        return (
            *(heads, heads.stride(0), cache[0], cache[1]),
            *(table, table.stride(0), self._sequences.rows, partials, partials.new_empty(shape)),
        )

    def _attend_unique(
        self, *common: object, out: Tensor, sinks: Tensor | None, rope: tuple[object, ...] | None
    ) -> None:
        attend_unique[(self._unique_count * self._spec.kv_heads,)](
            *common,
            *(self._sequences.computed_tokens, self._unique, self._arrivals, out, sinks),
            *(rope or (None, None, None, 0.0, None)),
            CACHED=rope is None,
            QUERIES=self._queries,
            **self._narrow,
        )


class FusedRopeDecode(Decode, FusedRopeAttention):
    """Decode with RoPE and the cache write fused in, for batches that are latency-bound."""

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int) -> None:
        super().__init__(spec, fast_paths - {FastPath.SHARED_PREFIX}, graph_rows)
        self._narrow |= {"num_warps": 8, "num_stages": 3}

    def rope_and_run(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        assert gates is None or gates.stride(0) == qkv.stride(0) or len(qkv) == 1
        rope = (cos_sin, *(norm or (None, None, 0.0))[:3], gates)
        self._attend_unique(*self._common_arguments(qkv, cache), out=out, sinks=sinks, rope=rope)
