"""Attention for one query a sequence: plans its pieces, and launches the kernels on them."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import Geometry, RotatingAttention, Sequences
from outrider_kernels.attention.flashdecoding.pieces import attend_own, attend_shared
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

_LEAST_SHARING_ROWS = 3
_LEAST_SAVED_BYTES = 48 << 20  # of one layer's KV


def budget_for(geometry: Geometry, rows: int) -> Budget:
    programs = multiprocessors(geometry.device)
    group = geometry.query_heads // geometry.kv_heads
    key_bytes = 2 * geometry.kv_heads * geometry.head_dim * geometry.dtype.itemsize
    return Budget(
        own_pieces=max((2 if rows == 1 else 6) * programs // geometry.kv_heads, 1),
        least_own_keys=64,
        shared_pieces=max(programs // geometry.kv_heads, 1),
        least_shared_keys=256,
        members_per_piece=wide_tiling(geometry).lanes // group,
        least_saved_keys=_LEAST_SAVED_BYTES // key_bytes,
    )


class Decode(RotatingAttention):
    """A plan may have fewer sequences than `graph_rows`, even none."""

    def __init__(self, geometry: Geometry, fast_paths: FastPaths, graph_rows: int | None) -> None:
        self._geometry = geometry
        self._may_share = FastPath.SHARED_PREFIX in fast_paths
        self._graph_rows = graph_rows
        options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(geometry, narrow_tiling(geometry)) | options
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(self._narrow["GROUP"])
        self._wide = constants(geometry, wide_tiling(geometry)) | options
        self._programs = multiprocessors(geometry.device)
        self._reserve(graph_rows or 1)

    def plan(self, sequences: Sequences) -> None:
        self._sequences = sequences
        if self._graph_rows is None and len(sequences.kv_counts) > self._rows:
            self._reserve(len(sequences.kv_counts))
        pieces = cut(sequences.kv_counts, sequences.shared if self._shares else (), self._budget)
        table = np.zeros(len(self._table.tensor), np.int32)
        table[0] = len(pieces.shared)
        for start, rows in zip(self._starts, pieces, strict=True):
            table[start : start + rows.size] = rows.ravel()
        self._table.write(table)
        # In a graph the grid is fixed, and the programs beyond this plan's pieces end at once.
        most = self._budget.most_own_pieces(self._rows)
        self._own_count = len(pieces.own) if self._graph_rows is None else most

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        self._launch(queries, None, None, cache, out, cached=True)

    def rotate_and_run(
        self, qkv: Tensor, cos_sin: Tensor | None, norm: HeadNorm | None, cache: Tensor, out: Tensor
    ) -> None:
        self._launch(qkv, cos_sin, norm, cache, out, cached=False)

    def _reserve(self, rows: int) -> None:
        geometry, device = self._geometry, self._geometry.device
        self._rows = rows
        self._budget = budget = budget_for(geometry, rows)
        self._shares = self._may_share and rows >= _LEAST_SHARING_ROWS
        # The number of shared pieces, then the three arrays of `Pieces`. All go in one copy.
        lines = [1, budget.most_own_pieces(rows), budget.most_shared_pieces(rows)]
        self._starts = (np.cumsum(lines) * PIECE_FIELDS).tolist()
        self._table = Mirror(self._starts[-1] + 2 * rows, torch.int32, device)
        self._own, self._shared, self._members = (self._table.tensor[at:] for at in self._starts)
        self._arrivals = torch.zeros(rows, geometry.kv_heads, dtype=torch.int32, device=device)

    def _launch(
        self,
        heads: Tensor,
        cos_sin: Tensor | None,
        norm: HeadNorm | None,
        cache: Tensor,
        out: Tensor,
        *,
        cached: bool,
    ) -> None:
        geometry, sequences = self._geometry, self._sequences
        shape = (self._budget.most_parts(self._rows), geometry.query_heads)
        parts = out.new_empty((*shape, geometry.head_dim), dtype=torch.float32)
        query_norm, key_norm, eps = norm or (None, None, 0.0)
        common = (
            *(heads, heads.stride(0), cos_sin, query_norm, eps, cache[0], cache[1]),
            *(sequences.page_table, sequences.page_table.stride(0), sequences.rows),
            *(parts, parts.new_empty(shape)),
        )
        if self._shares:
            attend_shared[(self._programs,)](
                *common, self._table.tensor, self._shared, self._members, **self._wide
            )
        attend_own[(self._own_count * geometry.kv_heads,)](
            *common,
            *(key_norm, sequences.computed_tokens, self._own, self._arrivals, out),
            CACHED=cached,
            **self._narrow,
        )
