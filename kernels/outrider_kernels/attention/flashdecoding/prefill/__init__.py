"""Prefill attention, for chunks of prompts: plans the tasks and launches the kernels."""

from typing import Any, ClassVar

import torch
import triton
from torch import Tensor

from outrider_kernels.attention.base import AttentionImpl, AttentionSpec, SequenceBatch
from outrider_kernels.attention.flashdecoding import segments, tiles
from outrider_kernels.attention.flashdecoding.prefill.kernels import (
    attend_prefill,
    fold_prefill,
    merge_prefill,
)
from outrider_kernels.attention.flashdecoding.prefill.planning import PrefillPlanner, SegmentPlanner
from outrider_kernels.attention.flashdecoding.prefill.tasks import Geometry
from outrider_kernels.attention.flashdecoding.tiles import AttentionTiling
from outrider_kernels.transfer import StaticBuffer, upload

_SPARE_GRAPH_TASKS = 8  # for blocks that are not full


class Prefill:
    """Attention for any number of queries a sequence, on any GPU."""

    _has_segments: ClassVar[bool] = True  # whether the kernel follows `segments` if it must

    def __init__(
        self,
        spec: AttentionSpec,
        graph_tokens: int | None,
        tiling: AttentionTiling | None = None,
        value_dim: int | None = None,
    ) -> None:
        """Values, and so results, may have a `value_dim` that is not the keys' head size."""
        self._spec = spec
        self._graph_tokens = graph_tokens
        tiling = tiling or _portable_tiling(spec)
        self._block_m, settings = tiling.block_m, tiles.constants(spec, tiling)
        self._options = {name: settings.pop(name) for name in ("num_warps", "num_stages")}
        # The sums of a warp group's 64 rows of 512 columns would not fit in its registers.
        parts = 2 if spec.head_dim == 512 and tiling.block_m >= 64 else 1
        value_dim = value_dim or spec.head_dim
        block_v = max(triton.next_power_of_2(value_dim), 16) // parts
        segment = segments.SEGMENT_KEYS if spec.invariant and self._has_segments else 0
        self._geometry = Geometry(
            **settings, VALUE_DIM=value_dim, BLOCK_V=block_v, PARTS=parts, SEGMENT=segment
        )
        self._runs = spec.kv_heads * parts  # of each task
        self._programs = tiles.multiprocessors(spec.device)
        planner = SegmentPlanner if segment else PrefillPlanner
        self._planner = planner(spec, self._block_m, self._runs, self._programs)
        self._must_compile_merge = self._planner.max_partials > 0  # in the warm-up
        self._static = None
        if graph_tokens is not None:
            size = self._planner.max_table_size(graph_tokens)
            self._static = StaticBuffer(size, torch.int32, spec.device)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        plan = self._planner.plan(sequences.query_counts, sequences.kv_counts)
        if self._static is None:
            self._table = upload(plan.table, self._spec.device)
            self._task_count, self._partial_count = plan.task_count, plan.partial_count
        else:
            self._static.write(plan.table)
            self._table, self._partial_count = self._static.tensor, self._planner.max_partials
            group = self._spec.query_heads // self._spec.kv_heads
            blocks = (self._graph_tokens or 0) * group // self._block_m
            self._task_count = max(blocks + _SPARE_GRAPH_TASKS, self._partial_count)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self.attend(queries, cache[0], cache[1], out, sinks)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """`run`, for pages of keys and of values that are not one tensor."""
        spec, sequences = self._spec, self._sequences
        shape = (max(self._partial_count, 1), spec.kv_heads * self._block_m)
        partials = out.new_empty((*shape, out.shape[-1]), dtype=torch.float32)
        stats = partials.new_empty((*shape, 2) if self._geometry.SEGMENT else shape)
        results = (self._table, sequences.query_starts, partials, stats, out)
        self._attend(
            *(queries, queries.stride(0), keys, values),
            *(sequences.page_table, sequences.page_table.stride(0)),
            *(sequences.computed_tokens, sequences.rows, sinks, *results),
        )
        if self._partial_count or self._must_compile_merge:
            self._must_compile_merge = False
            merge = fold_prefill if self._geometry.SEGMENT else merge_prefill
            merge[(4 * self._programs,)](*results, self._geometry)

    def _attend(self, *arguments: Any) -> None:
        attend_prefill[(self._task_count * self._runs,)](
            *arguments, self._sequences.last_seen, self._geometry, **self._options
        )


def _portable_tiling(spec: AttentionSpec) -> AttentionTiling:
    tiling = tiles.wide_tiling(spec)
    if spec.head_dim == 512 and spec.dtype.itemsize == 2 and tiles.capability(spec.device)[0] == 9:
        # Enough rows for Hopper's matrix instructions. Invariant keys must be tiled as in decoding.
        return AttentionTiling(128, tiling.block_n if spec.invariant else 32, 8, 3)
    return tiling


class CausalSelector:
    """Uses a kernel that is only causal, except in steps where an image's tokens see each other."""

    def __init__(self, causal: AttentionImpl, bidirectional: AttentionImpl) -> None:
        self._causal = self._planned = causal
        self._bidirectional = bidirectional

    def plan(self, sequences: SequenceBatch) -> None:
        self._planned = self._causal if sequences.last_seen is None else self._bidirectional
        self._planned.plan(sequences)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._planned.run(queries, cache, out, sinks)


def suits_hopper_kernel(spec: AttentionSpec) -> bool:
    """Whether `HopperPrefill` can serve it."""
    if spec.invariant and spec.head_dim > 128:  # it has no registers for the segments' total
        return False
    is_usual_head = spec.head_dim in (*range(48, 257, 16), 512)
    return is_usual_head and spec.dtype.itemsize == 2 and not spec.fp8_cache
