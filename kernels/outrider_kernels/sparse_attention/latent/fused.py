"""Sparse latent attention in Triton. It needs no plan, so one path decodes and prefills."""

import math

import torch
import triton
from torch import Tensor

from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention import LatentAttentionSpec, LatentWeights
from outrider_kernels.latent_attention.flashdecoding.projections import Projections
from outrider_kernels.latent_attention.flashdecoding.shapes import (
    absorbed_tiling,
    as_multi_query,
    shape_of,
)
from outrider_kernels.sparse_attention.fused import MAX_SPLITS
from outrider_kernels.sparse_attention.gathered import merge_splits
from outrider_kernels.sparse_attention.latent.kernels import (
    attend_to_selected,
    rope_and_cache_index,
)
from outrider_kernels.sparse_attention.latent.reference import IndexerInputs, KeyNorm
from outrider_kernels.sparse_attention.reference import IndexerSpec
from outrider_kernels.sparse_attention.selection import BlockSelector

MAX_QUERY_ROWS = 1 << 15  # tokens times heads that are absorbed at a time


class FusedSparseLatentAttention:
    """Absorbs the queries, and gathers each token's latents once for many heads."""

    def __init__(
        self, spec: LatentAttentionSpec, indexer: IndexerSpec, fast_paths: FastPaths
    ) -> None:
        self._spec, self._indexer, self._shape = spec, indexer, shape_of(spec)
        self._launch = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._tiling = absorbed_tiling(as_multi_query(spec), spec.heads)
        self._programs = tiles.multiprocessors(spec.device)  # each has its SM to itself
        self._projections = Projections(spec, fast_paths, None)
        self.select = BlockSelector(indexer, as_multi_query(spec), fast_paths)

    def rope_and_cache(self, inputs: IndexerInputs, norm: KeyNorm, index_cache: Tensor) -> None:
        queries, keys, cos_sin, slots = inputs
        rope_and_cache_index[(len(keys),)](
            *(queries, keys, keys.stride(0), *norm, cos_sin, slots, index_cache),
            ROTARY_DIM=self._indexer.rotary_dim,
            **self.select.sizes | self._launch,
        )

    def attend(
        self,
        queries: Tensor,
        weights: LatentWeights,
        cache: Tensor,
        selected: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        turn = max(MAX_QUERY_ROWS // (self._spec.heads * 16), 1) * 16  # keeps pointers aligned
        for start in range(0, len(queries), turn):
            span = slice(start, start + turn)
            self._projections.plan_all(min(turn, len(queries) - start))
            absorbed = self._projections.absorb(queries[span], weights)
            attended = self._attend(absorbed, cache, selected[span], positions[span])
            self._projections.project(attended, weights, out[span])

    def _attend(
        self, queries: Tensor, cache: Tensor, selected: Tensor, positions: Tensor
    ) -> Tensor:
        spec, shape, tiling, top = self._spec, self._shape, self._tiling, self._indexer.top_blocks
        rows = len(queries) * spec.heads
        programs = len(queries) * triton.cdiv(spec.heads, tiling.block_m)
        splits = min(self._programs // programs, triton.cdiv(top, tiling.block_n), MAX_SPLITS)
        splits = 1 if spec.invariant else max(splits, 1)
        attended = queries.new_empty(len(queries), spec.heads, shape.RANK)
        log_sums = queries.new_empty(rows * splits if splits > 1 else 1, dtype=torch.float32)
        partials = log_sums.new_empty(len(log_sums), shape.RANK)
        attend_to_selected[programs, splits](
            *(queries, cache, selected, positions, attended, partials, log_sums),
            *(selected.stride(0), shape, spec.scale * math.log2(math.e), top),
            *(tiling.block_m, tiling.block_n),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self._launch,
        )
        if splits > 1:
            merge_splits[(rows,)](
                *(partials, log_sums, attended, splits, MAX_SPLITS, shape.RANK, shape.BLOCK_RANK),
                num_warps=8,
                **self._launch,
            )
        return attended
