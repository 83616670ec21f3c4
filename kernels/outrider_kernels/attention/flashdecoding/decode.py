"""Attention for a few queries a sequence: plans its pieces, and launches the kernels on them."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, FusedRopeAttention, SequenceBatch
from outrider_kernels.attention.flashdecoding.decode_kernels import attend_own, attend_shared
from outrider_kernels.attention.flashdecoding.planning import PIECE_FIELDS, Budget, cut
from outrider_kernels.attention.flashdecoding.tiles import (
    constants,
    multiprocessors,
    narrow_tiling,
    wide_tiling,
)
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.ops.reference import QKNorm
from outrider_kernels.transfer import StaticBuffer

MOST_ROTATING_ROWS = 2  # with more, the larger kernel costs more than the launch that it saves
_LEAST_SAVED_BYTES = 48 << 20  # of one layer's KV; for less, the extra kernel and merge cost more


def budget_for(attention_spec: AttentionSpec, rows: int) -> Budget:
    programs = multiprocessors(attention_spec.device)
    group = attention_spec.query_heads // attention_spec.kv_heads
    key_bytes = (
        2
        * attention_spec.kv_heads
        * attention_spec.head_dim
        * (attention_spec.fp8_cache or attention_spec.dtype).itemsize
    )
    own_pieces = max((2 if rows == 1 else 6) * programs // attention_spec.kv_heads, 1)
    return Budget(
        own_pieces=0 if attention_spec.invariant else own_pieces,  # whole, as a prefill takes them
        least_own_keys=64,
        shared_pieces=max(programs // attention_spec.kv_heads, 1),
        least_shared_keys=256,
        members_per_piece=wide_tiling(attention_spec).lanes // group,
        least_saved_keys=_LEAST_SAVED_BYTES // key_bytes,
    )


class Decode:
    """A plan may have fewer sequences than `graph_rows`, even none."""

    def __init__(
        self,
        attention_spec: AttentionSpec,
        fast_paths: FastPaths,
        graph_rows: int | None,
        queries: int = 1,
    ) -> None:
        self._attention_spec = attention_spec
        self._queries = queries
        self._shares = (
            FastPath.SHARED_PREFIX in fast_paths and queries == 1 and not attention_spec.window
        )
        self._graph_rows = graph_rows
        options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(attention_spec, narrow_tiling(attention_spec, queries)) | options
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(queries * self._narrow["GROUP"])
        self._wide = constants(attention_spec, wide_tiling(attention_spec)) | options
        self._programs = multiprocessors(attention_spec.device)
        if (
            attention_spec.invariant
            and graph_rows
            and graph_rows * attention_spec.kv_heads <= self._programs
        ):
            # A program has a multiprocessor to itself, and all of a row's keys to get through.
            self._narrow["num_stages"] = self._wide["num_stages"]
        self._reserve(graph_rows or 1)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        if self._graph_rows is None and len(sequences.kv_counts) > self._rows:
            self._reserve(len(sequences.kv_counts))
        seen_by_all = sequences.kv_counts - (self._queries - 1)  # every piece must have such a key
        if self._attention_spec.window:  # its pieces count from its start, which the device finds
            seen_by_all = np.minimum(seen_by_all, self._attention_spec.window)
        pieces = cut(seen_by_all, sequences.shared if self._shares else (), self._budget)
        table = np.zeros(len(self._table.tensor), np.int32)
        table[0] = len(pieces.shared)
        for start, rows in zip(self._starts, pieces, strict=True):
            table[start : start + rows.size] = rows.ravel()
        self._table.write(table)
        # In a graph the grid is fixed, and the programs beyond this plan's pieces end at once.
        most = self._budget.most_own_pieces(self._rows)
        self._own_count = len(pieces.own) if self._graph_rows is None else most

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        common = self._common_arguments(queries, cache)
        if self._shares:
            attend_shared[(self._programs,)](
                *common, self._table.tensor, self._shared, self._members, **self._wide
            )
        self._attend_own(*common, out=out, rotation=None)

    def _reserve(self, rows: int) -> None:
        attention_spec, device = self._attention_spec, self._attention_spec.device
        self._rows = rows
        self._budget = budget = budget_for(attention_spec, rows)
        # The number of shared pieces, then the three arrays of `Pieces`. All go in one copy.
        lines = [1, budget.most_own_pieces(rows), budget.most_shared_pieces(rows)]
        self._starts = (np.cumsum(lines) * PIECE_FIELDS).tolist()
        self._table = StaticBuffer(self._starts[-1] + 2 * rows, torch.int32, device)
        self._own, self._shared, self._members = (self._table.tensor[at:] for at in self._starts)
        self._arrivals = torch.zeros(
            rows, attention_spec.kv_heads, dtype=torch.int32, device=device
        )

    def _common_arguments(self, heads: Tensor, cache: Tensor) -> tuple[object, ...]:
        attention_spec, table = self._attention_spec, self._sequences.page_table
        shape = (self._budget.most_parts(self._rows), self._queries * attention_spec.query_heads)
        parts = heads.new_empty((*shape, attention_spec.head_dim), dtype=torch.float32)
        return (
            *(heads, heads.stride(0), cache[0], cache[1]),
            *(table, table.stride(0), self._sequences.rows, parts, parts.new_empty(shape)),
        )

    def _attend_own(
        self, *common: object, out: Tensor, rotation: tuple[object, ...] | None
    ) -> None:
        attend_own[(self._own_count * self._attention_spec.kv_heads,)](
            *common,
            *(self._sequences.computed_tokens, self._own, self._arrivals, out),
            *(rotation or (None, None, None, 0.0)),
            CACHED=rotation is None,
            QUERIES=self._queries,
            **self._narrow,
        )


class RotatingDecode(Decode, FusedRopeAttention):
    """For up to `MOST_ROTATING_ROWS` sequences, whose time is all latency."""

    def __init__(
        self, attention_spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int
    ) -> None:
        super().__init__(attention_spec, fast_paths - {FastPath.SHARED_PREFIX}, graph_rows)
        self._narrow["num_warps"] *= 2

    def rope_and_run(
        self, qkv: Tensor, cos_sin: Tensor | None, norm: QKNorm | None, cache: Tensor, out: Tensor
    ) -> None:
        rotation = (cos_sin, *(norm or (None, None, 0.0)))
        self._attend_own(*self._common_arguments(qkv, cache), out=out, rotation=rotation)
