"""Batch-invariant decode attention, with KV splits and cascade attention at fixed positions."""

import numpy as np
import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionSpec, SequenceBatch
from outrider_kernels.attention.flashdecoding import segments
from outrider_kernels.attention.flashdecoding.decode_kernels import attend_shared
from outrider_kernels.attention.flashdecoding.decode_tilings import (
    budget_for,
    narrow_tiling,
    shared_tiling,
    worth_sharing,
)
from outrider_kernels.attention.flashdecoding.invariant.kernel import attend_segments
from outrider_kernels.attention.flashdecoding.invariant.planning import plan_segments
from outrider_kernels.attention.flashdecoding.planning import KEY_STEP, SPLIT_FIELDS
from outrider_kernels.attention.flashdecoding.tiles import constants, head_shrink, multiprocessors
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.transfer import StaticBuffer

_MAX_PARTIAL_BYTES = 64 << 20
_PREFETCHING_ROWS = 8  # up to here attention is latency-bound
_PREFETCHED_BYTES = 8 << 20


class InvariantDecode:
    """As `Decode`, with the bits of a prefill."""

    def __init__(
        self, spec: AttentionSpec, fast_paths: FastPaths, graph_rows: int | None, queries: int = 1
    ) -> None:
        self._spec = spec
        self._queries = queries
        self._graph_rows = graph_rows
        self._segment_keys = segments.SEGMENT_KEYS
        self._options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._narrow = constants(spec, narrow_tiling(spec, queries))
        self._narrow["BLOCK_GROUP"] = triton.next_power_of_2(queries * self._narrow["GROUP"])
        if (self._narrow["BLOCK_M"], self._narrow["num_warps"], head_shrink(spec)) == (16, 4, 1):
            self._narrow["maxnreg"] = 128  # so that four programs fit on an SM
        self._wide = constants(spec, shared_tiling(spec))
        self._programs = multiprocessors(spec.device)
        self._reserve(graph_rows or 1)
        self._cascade = FastPath.SHARED_PREFIX in fast_paths and queries == 1 and graph_rows != 1
        self._cascade &= worth_sharing(spec, self._budget, graph_rows)

    def _reserve(self, rows: int) -> None:
        spec, device = self._spec, self._spec.device
        self._rows = rows
        self._budget = budget_for(spec, rows)
        self._planned_steps: bytes | None = None
        max_keys = spec.window or spec.max_row_pages * spec.page_tokens
        self._spare_partials = min(
            rows * (triton.cdiv(max_keys, self._segment_keys) + 1),
            _MAX_PARTIAL_BYTES // (4 * self._queries * spec.query_heads * spec.head_dim),
        )
        # The number of shared tasks, then the arrays of `plan_segments`, each of them aligned.
        members = triton.cdiv(2 * rows, SPLIT_FIELDS)
        lengths = [1, self._budget.max_unique_splits(rows), members, self._spare_partials]
        *self._starts, size = (np.cumsum(lengths) * SPLIT_FIELDS).tolist()
        self._table = StaticBuffer(size, torch.int32, device)
        self._arrays = [self._table.tensor[at:] for at in self._starts]
        self._arrivals = torch.zeros(rows, spec.kv_heads, dtype=torch.int32, device=device)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        kv_counts, shared = sequences.kv_counts, sequences.shared if self._cascade else ()
        if self._graph_rows is None and len(kv_counts) > self._rows:
            self._reserve(len(kv_counts))
        starts = self._spec.first_visible(kv_counts - self._queries)
        # Without shared prefixes, the plan changes only when a row starts another step of keys.
        steps = None if shared else (np.stack([starts, kv_counts - 1]) // KEY_STEP).tobytes()
        if not shared and steps == self._planned_steps:
            return
        self._planned_steps = steps
        unique, _, tasks = arrays = plan_segments(
            starts, kv_counts, shared, self._budget, self._segment_keys, self._spare_partials
        )
        table = np.zeros(self._starts[-1] + tasks.size, np.int32)
        table[0] = len(tasks)
        for start, rows in zip(self._starts, arrays, strict=True):
            table[start : start + rows.size] = rows.ravel()
        self._table.write(table)
        limit = self._budget.max_unique_splits(self._rows)
        self._task_count = len(unique) if self._graph_rows is None else limit

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        spec, sequences, table = self._spec, self._sequences, self._sequences.page_table
        shape = (self._rows + self._spare_partials, self._queries * spec.query_heads)
        stats = queries.new_empty((*shape, 2), dtype=torch.float32)
        common = (
            *(queries, queries.stride(0), cache[0], cache[1], table, table.stride(0)),
            *(sequences.rows, stats.new_empty(*shape, spec.head_dim), stats),
            sequences.computed_tokens,
        )
        unique, members, shared = self._arrays
        if self._cascade:
            attend_shared[(self._programs,)](
                *common, self._table.tensor, shared, members, **self._wide, **self._options
            )
        segment_bytes = 2 * self._segment_keys * spec.head_dim * cache.itemsize
        prefetching = _PREFETCHED_BYTES // segment_bytes * (self._rows <= _PREFETCHING_ROWS)
        attend_segments[(self._task_count * spec.kv_heads,)](
            *(*common, unique, self._arrivals, out, sinks, prefetching),
            *(self._queries, self._segment_keys),
            **self._narrow,
            **self._options,
        )
