"""Absorbed decode, for a few queries a sequence, with the KV splits of plain attention."""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.attention.flashdecoding.decode import Decode
from outrider_kernels.attention.flashdecoding.decode_kernels import merge_planned
from outrider_kernels.attention.flashdecoding.decode_tilings import merge_launch
from outrider_kernels.attention.flashdecoding.planning import KEY_STEP, SplitBudget
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import (
    FusedLatentAttention,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
)
from outrider_kernels.latent_attention.flashdecoding.attention_kernels import decode_latents
from outrider_kernels.latent_attention.flashdecoding.projection_kernels import (
    merge_and_project_values,
)
from outrider_kernels.latent_attention.flashdecoding.projections import Projections
from outrider_kernels.latent_attention.flashdecoding.shapes import (
    absorbed_tiling,
    as_multi_query,
    shape_of,
)

MAX_QUERIES = 8  # of a sequence; they fill the smallest tile

_MAX_FUSED_MERGE_ROWS = 4  # each row then reads the values' weights for itself
_ONE_WAVE_ROWS = 32  # up to so many, a split for each SM balances well enough


class LatentDecode(FusedLatentAttention):
    """Three launches for a few rows, RoPE and the cache write included; otherwise four."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_rows: int | None, queries: int
    ) -> None:
        self._projections = Projections(spec, fast_paths, graph_rows and graph_rows * queries)
        self.rope_and_cache = self._projections.rope_and_cache
        self._splits = _LatentSplits(spec, fast_paths, graph_rows, queries)
        self._fuses_merge = queries == 1 and 0 < (graph_rows or 0) <= _MAX_FUSED_MERGE_ROWS

    def plan(self, sequences: SequenceBatch) -> None:
        self._projections.plan(sequences)
        self._splits.plan(sequences)

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        self._attend(self._projections.absorb(queries, weights), weights, cache, out)

    def rope_and_run(
        self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor, out: Tensor
    ) -> None:
        self._attend(self._projections.rope_and_absorb(inputs, weights, cache), weights, cache, out)

    def _attend(self, absorbed: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        if self._fuses_merge:
            self._splits.attend_and_project(absorbed, cache, weights.kv_b, out)
        else:
            self._projections.project(self._splits.attend(absorbed, cache), weights, out)


class _LatentSplits(Decode):
    """Heads that do not fit one program are grouped, and the planner sees a KV head in each."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_rows: int | None, queries: int
    ) -> None:
        multi_query, self._shape = as_multi_query(spec), shape_of(spec)
        most_heads = absorbed_tiling(multi_query, queries * spec.heads).block_m // queries
        group = max(size for size in range(1, most_heads + 1) if spec.heads % size == 0)
        grouped = replace(multi_query, kv_heads=spec.heads // group)
        super().__init__(grouped, fast_paths - {FastPath.SHARED_PREFIX}, graph_rows, queries)
        constants = tiles.constants(grouped, absorbed_tiling(grouped, queries * group))
        names = ("GROUP", "SCALE_LOG2", "PAGE_TOKENS", "BLOCK_M", "BLOCK_N")
        self._constants = {name: constants[name] for name in (*names, "num_warps", "num_stages")}
        self._kernel = decode_latents
        is_usual = (spec.kv_lora_rank, spec.rope_dim, spec.dtype.itemsize) == (512, 64, 2)
        if FastPath.FA3 in fast_paths and is_usual:
            from outrider_kernels.latent_attention.flashdecoding.hopper import decode_latents_hopper

            self._kernel, self._constants["num_warps"] = decode_latents_hopper, 4

    def attend(self, absorbed: Tensor, cache: Tensor) -> Tensor:
        """The attended latents, [tokens, heads, kv_lora_rank]."""
        attended = absorbed.new_empty(*absorbed.shape[:2], self._shape.RANK)
        partials = self._launch(absorbed, cache, attended)
        at_once = max(self._budget.unique_splits // self._rows, 8) if self._graph_rows else 16
        grid, merging = merge_launch(self._spec, self._rows, at_once, self._queries)
        merge_planned[grid](
            attended, *partials, self._arrays[3], self._queries, **merging, **self._options
        )
        return attended

    def attend_and_project(
        self, absorbed: Tensor, cache: Tensor, kv_b: Tensor, out: Tensor
    ) -> None:
        shape, partials = self._shape, self._launch(absorbed, cache, None)
        columns = 64 // (out.itemsize // 2)
        merge_and_project_values[triton.cdiv(shape.VALUE_DIM, columns), shape.HEADS, self._rows](
            self._arrays[3], *partials, kv_b, out, shape, columns, 32, num_warps=8, **self._options
        )

    def _launch(
        self, absorbed: Tensor, cache: Tensor, attended: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        spec, sequences, table = self._spec, self._sequences, self._sequences.page_table
        size = (self._budget.max_unique_splits(self._rows), self._queries * spec.query_heads)
        lse = absorbed.new_empty(size, dtype=torch.float32)
        partials = (lse.new_empty(*size, spec.head_dim), lse)
        self._kernel[(self._unique_count * spec.kv_heads,)](
            *(absorbed, cache, table, table.stride(0), sequences.rows, sequences.computed_tokens),
            *(self._arrays[0], *partials, attended, self._shape, self._queries),
            **self._constants,
            **self._options,
        )
        return partials

    def _budget_for(self, rows: int) -> SplitBudget:
        """A program has its SM to itself."""
        waves = 1 if rows <= _ONE_WAVE_ROWS else 2
        splits = max(waves * self._programs // self._spec.kv_heads, 1)
        return SplitBudget(splits, KEY_STEP, 0, KEY_STEP, 1, 0)
