"""Attention for a few queries a sequence: plans its pieces, and launches the kernels on them."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import Geometry, RotatingAttention, Sequences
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
from outrider_kernels.ops.reference import HeadNorm
from outrider_kernels.transfer import Mirror

MOST_ROTATING_ROWS = 2  # with more, the larger kernel costs more than the launch that it saves
_LEAST_SAVED_BYTES = 48 << 20  # of one layer's KV; for less, the extra kernel and merge cost more


def budget_for(geometry: Geometry, rows: int) -> Budget:
    programs = multiprocessors(geometry.device)
    group = geometry.query_heads // geometry.kv_heads
    key_bytes = (
        2 * geometry.kv_heads * geometry.head_dim * (geometry.fp8_cache or geometry.dtype).itemsize
    )
    own_pieces = max((2 if rows == 1 else 6) * programs // geometry.kv_heads, 1)
    return Budget(
        own_pieces=0 if geometry.invariant else own_pieces,  # whole, as a prefill takes them
        least_own_keys=64,
        shared_pieces=max(programs // geometry.kv_heads, 1),
        least_shared_keys=256,
        members_per_piece=wide_tiling(geometry).lanes // group,
        least_saved_keys=_LEAST_SAVED_BYTES // key_bytes,
    )


class Decode:
    """A plan may have fewer sequences than `graph_rows`, even none."""

    def __init__(
        self, geometry: Geometry, fast_paths: FastPaths, graph_rows: int | None, queries: int = 1
    ) -> None:
        self._geometry = geometry
        self._queries = queries
        self._shares = FastPath.SHARED_PREFIX in fast_paths and queries == 1 and not geometry.window
        self._graph_rows = graph_rows
        options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(geometry, narrow_tiling(geometry, queries)) | options
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(queries * self._narrow["GROUP"])
        self._wide = constants(geometry, wide_tiling(geometry)) | options
        self._programs = multiprocessors(geometry.device)
        if geometry.invariant and graph_rows and graph_rows * geometry.kv_heads <= self._programs:
            # A program has a multiprocessor to itself, and all of a row's keys to get through.
            self._narrow["num_stages"] = self._wide["num_stages"]
        self._reserve(graph_rows or 1)

    def plan(self, sequences: Sequences) -> None:
        self._sequences = sequences
        if self._graph_rows is None and len(sequences.kv_counts) > self._rows:
            self._reserve(len(sequences.kv_counts))
        seen_by_all = sequences.kv_counts - (self._queries - 1)  # every piece must have such a key
        if self._geometry.window:  # its pieces count from its start, which the device finds
            seen_by_all = np.minimum(seen_by_all, self._geometry.window)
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
        geometry, device = self._geometry, self._geometry.device
        self._rows = rows
        self._budget = budget = budget_for(geometry, rows)
        # The number of shared pieces, then the three arrays of `Pieces`. All go in one copy.
        lines = [1, budget.most_own_pieces(rows), budget.most_shared_pieces(rows)]
        self._starts = (np.cumsum(lines) * PIECE_FIELDS).tolist()
        self._table = Mirror(self._starts[-1] + 2 * rows, torch.int32, device)
        self._own, self._shared, self._members = (self._table.tensor[at:] for at in self._starts)
        self._arrivals = torch.zeros(rows, geometry.kv_heads, dtype=torch.int32, device=device)

    def _common_arguments(self, heads: Tensor, cache: Tensor) -> tuple[object, ...]:
        geometry, table = self._geometry, self._sequences.page_table
        shape = (self._budget.most_parts(self._rows), self._queries * geometry.query_heads)
        parts = heads.new_empty((*shape, geometry.head_dim), dtype=torch.float32)
        return (
            *(heads, heads.stride(0), cache[0], cache[1]),
            *(table, table.stride(0), self._sequences.rows, parts, parts.new_empty(shape)),
        )

    def _attend_own(
        self, *common: object, out: Tensor, rotation: tuple[object, ...] | None
    ) -> None:
        attend_own[(self._own_count * self._geometry.kv_heads,)](
            *common,
            *(self._sequences.computed_tokens, self._own, self._arrivals, out),
            *(rotation or (None, None, None, 0.0)),
            CACHED=rotation is None,
            QUERIES=self._queries,
            **self._narrow,
        )


class RotatingDecode(Decode, RotatingAttention):
    """For up to `MOST_ROTATING_ROWS` sequences, whose time is all latency."""

    def __init__(self, geometry: Geometry, fast_paths: FastPaths, graph_rows: int) -> None:
        super().__init__(geometry, fast_paths - {FastPath.SHARED_PREFIX}, graph_rows)
        self._narrow["num_warps"] *= 2

    def rotate_and_run(
        self, qkv: Tensor, cos_sin: Tensor | None, norm: HeadNorm | None, cache: Tensor, out: Tensor
    ) -> None:
        rotation = (cos_sin, *(norm or (None, None, 0.0)))
        self._attend_own(*self._common_arguments(qkv, cache), out=out, rotation=rotation)
