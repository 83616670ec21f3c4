"""Prefill: each sequence takes the absorbed form or the expanded one, whichever is less work."""

from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.attention.flashdecoding.prefill import Prefill
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.latent_attention.base import LatentAttentionSpec, LatentWeights
from outrider_kernels.latent_attention.flashdecoding.attention_kernels import prefill_latents
from outrider_kernels.latent_attention.flashdecoding.expanded import ExpandedPrefill
from outrider_kernels.latent_attention.flashdecoding.projections import Projections
from outrider_kernels.latent_attention.flashdecoding.shapes import (
    absorbed_tiling,
    as_multi_query,
    shape_of,
)

_MAX_BLOCK_M = 32


class AbsorbedPrefill:
    """Reads the cache as it is. Under a batch-invariant spec it also decodes, to the same bits."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_tokens: int | None
    ) -> None:
        self._projections = Projections(spec, fast_paths, graph_tokens)
        self.rope_and_cache = self._projections.rope_and_cache
        self._tasks = _LatentTasks(spec, graph_tokens)

    def plan(self, sequences: SequenceBatch, owned: npt.NDArray[np.bool_] | None = None) -> None:
        """For all of the sequences, or the `owned` ones."""
        self._projections.plan(sequences, owned)
        if owned is not None:
            sequences = replace(sequences, query_counts=sequences.query_counts * owned)
        self._tasks.plan(sequences)

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        absorbed = self._projections.absorb(queries, weights)
        attended = absorbed.new_empty(*absorbed.shape[:2], weights.kv_b.shape[2])
        self._tasks.attend(absorbed, cache, cache, attended)
        self._projections.project(attended, weights, out)


class LatentPrefill:
    """Expands the sequences where that pays, and absorbs the others."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_tokens: int | None
    ) -> None:
        self._absorbed = AbsorbedPrefill(spec, fast_paths, graph_tokens)
        self._expanded = ExpandedPrefill(spec, fast_paths, graph_tokens)
        self.rope_and_cache = self._absorbed.rope_and_cache
        self._is_graph = graph_tokens is not None
        self._must_compile = True  # in the warm-up

    def plan(self, sequences: SequenceBatch) -> None:
        absorbed = ~self._expanded.plan(sequences)
        self._absorbs = self._is_graph or self._must_compile or absorbed.any()
        if self._absorbs:
            self._absorbed.plan(sequences, absorbed)

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        self._must_compile = False
        self._expanded.run(queries, weights, cache, out)
        if self._absorbs:
            self._absorbed.run(queries, weights, cache, out)


class _LatentTasks(Prefill):
    _has_segments = False

    def __init__(self, spec: LatentAttentionSpec, graph_tokens: int | None) -> None:
        multi_query, self._shape = as_multi_query(spec), shape_of(spec)
        super().__init__(multi_query, graph_tokens, absorbed_tiling(multi_query, _MAX_BLOCK_M))

    def _attend(self, *arguments: Any) -> None:
        queries, _stride, cache, _values, *paging, _sinks = arguments[:9]
        prefill_latents[(self._task_count,)](
            queries, cache, *paging, *arguments[9:], self._shape, self._geometry, **self._options
        )
