"""Latent attention by flashinfer, which has only the absorbed form. Import this only on CUDA.

As for plain attention, our own kernels stand in for it in decode and in a prefill's CUDA graph.
They also take the prefills that are less work in the expanded form.
"""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from outrider_kernels.attention import BackendUnavailableError, SequenceBatch
from outrider_kernels.attention.base import Ints
from outrider_kernels.attention.flashinfer import (
    check_usable,
    host_starts,
    list_pages,
    reporting_build_errors,
)
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import (
    LatentAttentionImpl,
    LatentAttentionSpec,
    LatentWeights,
    LimitedInGraphs,
)
from outrider_kernels.latent_attention.flashdecoding import LatentFlashDecodingBackend
from outrider_kernels.latent_attention.flashdecoding.expanded import worth_expanding
from outrider_kernels.latent_attention.flashdecoding.projections import Projections
from outrider_kernels.transfer import stage

_WORKSPACE_BYTES = 128 << 20  # for the partials of KV splits; the size that flashinfer advises


class LatentFlashInferBackend(LimitedInGraphs):
    """flashinfer's MLA wrapper, with flashdecoding for the rest."""

    name: ClassVar[str] = "flashinfer"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: LatentAttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        check_usable(spec.device, spec.dtype, invariant=spec.invariant)
        if torch.cuda.get_device_capability(spec.device)[0] < 8:
            raise BackendUnavailableError("flashinfer's latent attention needs Ampere or newer")
        self._spec = spec
        self._triton = LatentFlashDecodingBackend(spec, fast_paths)
        self.fast_paths = fast_paths - {FastPath.SHARED_PREFIX}
        self._ints = partial(torch.zeros, dtype=torch.int32, device=spec.device)
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=spec.device)
        self._new_wrapper = partial(BatchMLAPagedAttentionWrapper, workspace, backend="fa2")
        self._graph_pages = self._ints(0)
        # The first plan compiles a kernel. Find out now if it cannot, while there is a fallback.
        zero, one = self._ints(1).long(), np.ones(1, np.int64)
        with reporting_build_errors():
            self._eager().plan(SequenceBatch(self._ints(1, 1), zero, zero, zero, one, one))

    def suits_graph(self, query_counts: Ints, kv_counts: Ints) -> bool:
        return self._triton.suits_graph(query_counts, kv_counts)

    def prefill(self, graph_tokens: int | None = None) -> LatentAttentionImpl:
        triton = self._triton.prefill(graph_tokens)
        return triton if graph_tokens else _FormSelector(self._eager(), triton)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> LatentAttentionImpl:
        if FastPath.TRITON_DECODE in self.fast_paths or queries > 1:
            return self._triton.decode(graph_rows, queries)
        if graph_rows is None:
            return self._eager()
        # Graphs run one at a time, so they share the list of pages.
        if len(self._graph_pages) < (max_pages := graph_rows * self._spec.max_row_pages):
            self._graph_pages = self._ints(max_pages)
        wrapper = self._new_wrapper(
            use_cuda_graph=True,
            qo_indptr=self._ints(graph_rows + 1),
            kv_indptr=self._ints(graph_rows + 1),
            kv_indices=self._graph_pages,
            kv_len_arr=self._ints(graph_rows),
        )
        return _Absorbed(self._spec, self.fast_paths, wrapper, graph_rows)

    def _eager(self) -> LatentAttentionImpl:
        return _Absorbed(self._spec, self.fast_paths, self._new_wrapper(), None)


class _FormSelector:
    """Gives flashinfer the steps in which no sequence is worth expanding."""

    def __init__(self, absorbed: LatentAttentionImpl, either: LatentAttentionImpl) -> None:
        self._absorbed, self._either = absorbed, either
        self.rope_and_cache = either.rope_and_cache

    def plan(self, sequences: SequenceBatch) -> None:
        expands = worth_expanding(sequences.query_counts, sequences.kv_counts).any()
        self._planned = self._either if expands else self._absorbed
        self._planned.plan(sequences)

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        self._planned.run(queries, weights, cache, out)


class _Absorbed:
    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, wrapper: Any, graph_rows: int | None
    ) -> None:
        self._spec, self._wrapper = spec, wrapper
        self._projections = Projections(spec, fast_paths, graph_rows)
        self.rope_and_cache = self._projections.rope_and_cache
        self._plan_copied = torch.cuda.Event()

    def plan(self, sequences: SequenceBatch) -> None:
        spec = self._spec
        self._projections.plan(sequences)
        page_starts, pages = list_pages(sequences, spec.page_tokens)
        self._plan_copied.synchronize()  # the wrapper writes every plan to one pinned buffer
        self._wrapper.plan(
            qo_indptr=host_starts(sequences.query_counts, spec.device),
            kv_indptr=page_starts,
            kv_indices=pages,
            kv_len_arr=stage(sequences.kv_counts.astype(np.int32), spec.device),
            num_heads=spec.heads,
            head_dim_ckv=spec.kv_lora_rank,
            head_dim_kpe=spec.rope_dim,
            page_size=spec.page_tokens,
            causal=True,
            sm_scale=spec.scale,
            q_data_type=spec.dtype,
            kv_data_type=spec.dtype,
        )
        self._plan_copied.record()

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        parts = [self._spec.kv_lora_rank, self._spec.rope_dim]
        absorbed = self._projections.absorb(queries, weights)
        attended = absorbed.new_empty(*absorbed.shape[:2], parts[0])
        (q_nope, q_pe), (ckv, kpe) = absorbed.split(parts, 2), cache.split(parts, 2)
        self._wrapper.run(q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv, kpe_cache=kpe, out=attended)
        self._projections.project(attended, weights, out)
