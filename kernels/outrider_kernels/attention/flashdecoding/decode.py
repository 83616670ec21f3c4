"""Decode attention, for a few queries a sequence: plans the KV splits and launches the kernels."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, SequenceBatch
from outrider_kernels.attention.flashdecoding.decode_kernels import (
    attend_shared,
    attend_unique,
    merge_planned,
)
from outrider_kernels.attention.flashdecoding.decode_tilings import (
    budget_for,
    merge_launch,
    narrow_tiling,
    shared_tiling,
    worth_sharing,
)
from outrider_kernels.attention.flashdecoding.planning import (
    KEY_STEP,
    SPLIT_FIELDS,
    SplitBudget,
    plan_splits,
)
from outrider_kernels.attention.flashdecoding.tiles import constants, multiprocessors
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.transfer import StaticBuffer

_MERGE_KERNEL_SPLITS = 2  # in a graph with at least so many a row, a second kernel merges


class Decode:
    """Split-KV decode. A plan may have fewer sequences than `graph_rows`, even none."""

    def __init__(
        self, spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int | None, queries: int = 1
    ) -> None:
        self._spec = spec
        self._queries = queries
        self._graph_rows = graph_rows
        self._options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(spec, narrow_tiling(spec, queries))
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(queries * self._narrow["GROUP"])
        self._wide = constants(spec, shared_tiling(spec))
        self._programs = multiprocessors(spec.device)
        self._planned_steps: bytes | None = None
        self._reserve(graph_rows or 1)
        self._cascade = FastPath.SHARED_PREFIX in fast_paths and queries == 1
        self._cascade &= worth_sharing(spec, self._budget, graph_rows)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        if self._graph_rows is None and len(sequences.kv_counts) > self._rows:
            self._reserve(len(sequences.kv_counts))
        positions = sequences.kv_counts - self._queries  # of each sequence's first query
        starts, shared = self._spec.first_visible(positions), sequences.shared
        if not (self._cascade and shared):
            # Without shared prefixes, the plan changes only when a row starts another step of keys.
            steps = ((positions - starts) // KEY_STEP).tobytes()
            if steps == self._planned_steps:
                return
            self._planned_steps, shared = steps, ()
        else:
            self._planned_steps = None
        splits = plan_splits(starts, positions + 1, shared, self._budget)
        table = np.zeros(len(self._table.tensor), np.int32)
        table[0] = len(splits.shared)
        for start, rows in zip(self._starts, splits, strict=True):
            table[start : start + rows.size] = rows.ravel()
        self._table.write(table)
        # In a graph the grid is fixed, and the programs beyond this plan's splits exit at once.
        limit = self._budget.max_unique_splits(self._rows)
        self._unique_count = len(splits.unique) if self._graph_rows is None else limit

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        spec, sequences, table = self._spec, self._sequences, self._sequences.page_table
        most = self._budget.max_partials if self._cascade else self._budget.max_unique_splits
        shape = (most(self._rows), self._queries * spec.query_heads)
        lse = queries.new_empty(shape, dtype=torch.float32)
        partials = (lse.new_empty(*shape, spec.head_dim), lse)
        common = (
            *(queries, queries.stride(0), cache[0], cache[1], table, table.stride(0)),
            *(sequences.rows, *partials, sequences.computed_tokens),
        )
        unique, shared, members, ranges = self._arrays
        if self._cascade:
            attend_shared[(self._programs,)](
                *common, self._table.tensor, shared, members, **self._wide, **self._options
            )
        attend_unique[(self._unique_count * spec.kv_heads,)](
            *common,
            unique,
            self._arrivals,
            out,
            sinks,
            self._queries,
            **self._narrow,
            **self._options,
        )
        if self._merge:
            grid, merging = self._merge
            merge_planned[grid](out, *partials, ranges, self._queries, **merging, **self._options)

    def _budget_for(self, rows: int) -> SplitBudget:
        return budget_for(self._spec, rows)

    def _reserve(self, rows: int) -> None:
        spec, device = self._spec, self._spec.device
        self._rows = rows
        self._budget = budget = self._budget_for(rows)
        self._planned_steps = None
        # The number of shared splits, then the arrays of `KVSplits`. All go in one copy.
        splits = [1, budget.max_unique_splits(rows), budget.max_shared_splits(rows)]
        pairs = -(
            -2 * rows // SPLIT_FIELDS
        )  # keeps each array aligned, and so the kernels the same
        *self._starts, size = (np.cumsum([*splits, pairs, pairs]) * SPLIT_FIELDS).tolist()
        self._table = StaticBuffer(size, torch.int32, device)
        self._arrays = [self._table.tensor[at:] for at in self._starts]
        self._merge = self._arrivals = None
        if (
            self._graph_rows
            and (splits_a_row := budget.unique_splits // rows) >= _MERGE_KERNEL_SPLITS
        ):
            self._merge = merge_launch(spec, rows, max(splits_a_row, 16), self._queries)
        else:
            self._arrivals = torch.zeros(rows, spec.kv_heads, dtype=torch.int32, device=device)
