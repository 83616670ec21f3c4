"""Latent attention on an x86 CPU: the absorbed form, around the kernel of plain attention."""

from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionImpl, AttentionSpec, SequenceBatch
from outrider_kernels.attention.cpu import CpuAttention
from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.packing import describe_cache
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.latent_attention.base import (
    LatentAttentionImpl,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
)

_TASK_ROWS = 128  # query heads that share one repacking of a page


class CpuLatentBackend:
    """`paged` in C++. It is batch-invariant, and a recording can replay it."""

    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: LatentAttentionSpec, fast_paths: FastPaths, library: Library) -> None:
        self._spec, self._library, self.fast_paths = spec, library, fast_paths

    def prefill(self, graph_tokens: int | None = None) -> LatentAttentionImpl:
        return self.decode(queries=max(_TASK_ROWS // self._spec.heads, 1))

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> LatentAttentionImpl:
        spec = self._spec
        sizes = spec.heads, 1, spec.cache_dim, spec.page_tokens, spec.max_row_pages
        multi_query = AttentionSpec(*sizes, spec.scale, spec.dtype, spec.device)
        attention = CpuAttention(multi_query, self._library, queries)
        return _CpuLatentAttention(spec, self._library, attention)


class CpuLatentOps:
    """The functions of the same names in `reference.py`."""

    def __init__(self, spec: LatentAttentionSpec, library: Library) -> None:
        self._spec, self._call = spec, library.call

    def rope_and_cache(self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor) -> None:
        spec, (queries, latents, cos_sin, slots) = self._spec, inputs
        type_code(queries[:1], latents[:1], weights.norm.weight)
        self._call(
            "latent_rope_and_cache",
            *describe_cache(cache, latents[:1]),
            *(queries, len(queries), queries.stride(0), spec.heads, spec.nope_dim, spec.rope_dim),
            *(latents, latents.stride(0), slots.long().contiguous()),
            None if cos_sin is None else cos_sin.float().contiguous(),
            *(weights.norm.weight, float(weights.norm.eps)),
        )

    def absorb_queries(self, queries: Tensor, weights: LatentWeights) -> Tensor:
        out = queries.new_empty(len(queries), self._spec.heads, self._spec.cache_dim)
        self._project(queries, weights, out, absorbs=True)
        return out

    def project_values(self, attended: Tensor, weights: LatentWeights, out: Tensor) -> None:
        self._project(attended, weights, out, absorbs=False)

    def _project(self, x: Tensor, weights: LatentWeights, out: Tensor, *, absorbs: bool) -> None:
        spec = self._spec
        self._call(
            "latent_projection",
            *(type_code(x[:1, :1], weights.kv_b, out), x, len(x)),
            *(x.stride(0), x.stride(1), weights.kv_b),
            *(spec.heads, spec.nope_dim, spec.value_dim, spec.kv_lora_rank, spec.rope_dim),
            *(absorbs, out),
        )


class _CpuLatentAttention(CpuLatentOps):
    def __init__(
        self, spec: LatentAttentionSpec, library: Library, attention: AttentionImpl
    ) -> None:
        super().__init__(spec, library)
        self._attention = attention

    def plan(self, sequences: SequenceBatch) -> None:
        self._attention.plan(sequences)

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        absorbed = self.absorb_queries(queries, weights)
        attended = torch.empty_like(absorbed)  # whole slots serve as the values
        self._attention.run(absorbed, cache, attended)
        self.project_values(attended[..., : self._spec.kv_lora_rank], weights, out)
