"""What comes before and after absorbed attention: RoPE, the cache write and both projections."""

import numpy as np
import numpy.typing as npt
import torch
import triton
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import LatentAttentionSpec, LatentInputs, LatentWeights
from outrider_kernels.latent_attention.flashdecoding.projection_kernels import (
    absorb_queries,
    project_values,
)
from outrider_kernels.latent_attention.flashdecoding.rope_kernels import rope_and_cache_latents
from outrider_kernels.latent_attention.flashdecoding.shapes import (
    as_multi_query,
    has_large_tiles,
    shape_of,
)
from outrider_kernels.transfer import StaticBuffer, upload

_FEW_TOKENS = 32  # a graph of so many takes small tiles, to spread the weights over all SMs


class Projections:
    """Launches those kernels. The projections touch only the tokens that were last planned."""

    def __init__(
        self, spec: LatentAttentionSpec, fast_paths: FastPaths, graph_tokens: int | None
    ) -> None:
        self._spec, self._shape = spec, shape_of(spec)
        self._options = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._static = StaticBuffer(graph_tokens, torch.int8, spec.device) if graph_tokens else None
        self._owned: Tensor | None = None
        self._query_starts: Tensor | None = None
        is_few = graph_tokens is not None and graph_tokens <= _FEW_TOKENS and not spec.invariant
        is_large = has_large_tiles(as_multi_query(spec)) and not is_few
        # Tokens, then columns of an absorbed query and of a value.
        self._blocks = (64, 128, 64) if is_large else (16, 64, 32)
        if spec.dtype.itemsize > 2 or tiles.capability(spec.device)[0] < 8:  # no tensor cores
            self._blocks = (4, 32, 16)

    def plan(self, sequences: SequenceBatch, owned: npt.NDArray[np.bool_] | None = None) -> None:
        """For all of the sequences' queries, or those of the `owned` ones."""
        self._query_starts, counts = sequences.query_starts, sequences.query_counts
        flags = np.ones(counts.sum(), np.int8) if owned is None else owned.repeat(counts)
        if self._static is None:
            self._owned = upload(flags.astype(np.int8), self._spec.device)
        else:
            self._owned = self._static.tensor
            padded = np.zeros(len(self._owned), np.int8)
            padded[: len(flags)] = flags
            self._static.write(padded)
        self._count = len(self._owned)

    def plan_all(self, count: int) -> None:
        """For the first `count` tokens. It uploads nothing, so a graph may capture it."""
        self._owned, self._query_starts, self._count = None, None, count

    def rope_and_cache(self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor) -> None:
        queries = inputs.queries
        rope_and_cache_latents[len(queries), 1 if inputs.cos_sin is None else 2](
            *(queries, queries.stride(0), *_cache_write(inputs, weights, cache), self._shape),
            triton.next_power_of_2(self._spec.heads),
            **self._options,
        )

    def absorb(self, queries: Tensor, weights: LatentWeights) -> Tensor:
        """From rotated queries to those that score the cache: [tokens, heads, cache_dim]."""
        return self._absorb(queries, weights, (None, 0, None, 0.0, None, None, None))

    def rope_and_absorb(
        self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor
    ) -> Tensor:
        """`rope_and_cache` and `absorb` in one kernel, if all the tokens are planned."""
        return self._absorb(inputs.queries, weights, _cache_write(inputs, weights, cache))

    def project(self, attended: Tensor, weights: LatentWeights, out: Tensor) -> None:
        """From the attended latents, [tokens, heads, kv_lora_rank], to each head's values."""
        spec, (tokens, _, columns), count = self._spec, self._blocks, self._count
        grid = (triton.cdiv(spec.value_dim, columns), spec.heads, triton.cdiv(count, tokens))
        project_values[grid](
            *(self._owned, self._query_starts, count, weights.kv_b, out, attended),
            *(self._shape, tokens, columns),
            num_warps=8 if tokens > 16 else 4,
            **self._options,
        )

    def _absorb(self, queries: Tensor, weights: LatentWeights, write: tuple[object, ...]) -> Tensor:
        spec, (tokens, columns, _), count = self._spec, self._blocks, self._count
        absorbed = queries.new_empty(len(queries), spec.heads, spec.cache_dim)
        blocks = triton.cdiv(spec.kv_lora_rank, columns) + 1 + (write[0] is not None)
        absorb_queries[blocks, spec.heads, triton.cdiv(count, tokens)](
            *(self._owned, self._query_starts, min(count, len(queries)), weights.kv_b, absorbed),
            *(queries, queries.stride(0), *write, self._shape, tokens, columns),
            num_warps=8 if tokens > 16 else 4,
            **self._options,
        )
        return absorbed


def _cache_write(inputs: LatentInputs, weights: LatentWeights, cache: Tensor) -> tuple[object, ...]:
    """The arguments of `cache_token`."""
    _, latents, cos_sin, slots = inputs
    return (latents, latents.stride(0), *weights.norm, cos_sin, slots, cache)
