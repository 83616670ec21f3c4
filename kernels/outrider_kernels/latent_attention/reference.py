"""Latent attention in plain PyTorch: the reference, and the fallback.

It is the absorbed form. The keys' half of `kv_b` is applied to the queries, and the values' half to
the result. What remains is multi-query attention whose values are the keys' leading part.
"""

from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.fast_paths import ATTENTION_FAST_PATHS, FastPaths
from outrider_kernels.latent_attention.base import (
    LatentAttentionImpl,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
)
from outrider_kernels.norm_rope.reference import rms_norm

_MAX_SCORES = 1 << 24  # held at once


def rope_and_cache(inputs: LatentInputs, weights: LatentWeights, cache: Tensor) -> None:
    queries, latents, cos_sin, slots = inputs
    rank = weights.kv_b.shape[2]
    rotating = queries[..., rank - latents.shape[1] :]
    rotating.copy_(_rotated(rotating, cos_sin))
    shared_keys = _rotated(latents[:, None, rank:], cos_sin)[:, 0]
    normed = rms_norm(latents[:, :rank], weights.norm)
    cache.flatten(0, 1)[slots] = torch.cat([normed, shared_keys], 1)


def absorb_queries(queries: Tensor, weights: LatentWeights, nope_dim: int) -> Tensor:
    """From rotated queries to those that score the cache's slots: [tokens, heads, cache_dim]."""
    absorbed = torch.einsum("thn,hnr->thr", queries[..., :nope_dim], weights.kv_b[:, :nope_dim])
    return torch.cat([absorbed, queries[..., nope_dim:]], 2)


def project_values(attended: Tensor, weights: LatentWeights, out: Tensor) -> None:
    """From the attended latents, [tokens, heads, kv_lora_rank], to each head's values."""
    out.copy_(torch.einsum("thr,hvr->thv", attended, weights.kv_b[:, -out.shape[2] :]))


def _rotated(x: Tensor, cos_sin: Tensor | None) -> Tensor:
    if cos_sin is None:
        return x
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class ReferenceBackend:
    """Gathers each sequence's pages."""

    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = False

    def __init__(self, spec: LatentAttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._spec = spec
        self.fast_paths = fast_paths - ATTENTION_FAST_PATHS

    def prefill(self, graph_tokens: int | None = None) -> LatentAttentionImpl:
        return ReferenceLatentAttention(self._spec)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> LatentAttentionImpl:
        return ReferenceLatentAttention(self._spec)


class ReferenceLatentAttention:
    """One sequence at a time."""

    rope_and_cache = staticmethod(rope_and_cache)

    def __init__(self, spec: LatentAttentionSpec) -> None:
        self._spec = spec

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        spec, batch, start = self._spec, self._sequences, 0
        queries = absorb_queries(queries, weights, spec.nope_dim)
        attended = queries.new_zeros(len(queries), spec.heads, spec.kv_lora_rank)
        columns = (batch.rows, batch.query_counts, batch.kv_counts)
        for row, query_count, kv_count in zip(*(one.tolist() for one in columns), strict=True):
            pages = batch.page_table[row, : -(-kv_count // spec.page_tokens)]
            keys = cache.index_select(0, pages).flatten(0, 1)[:kv_count].float()
            at = torch.arange(kv_count, device=keys.device)
            step = max(_MAX_SCORES // max(spec.heads * kv_count, 1), 1)
            for first in range(0, query_count, step):
                positions = at[kv_count - query_count + first :][:step]
                span = slice(start + first, start + first + len(positions))
                scores = queries[span].float() @ keys.T * spec.scale
                scores.masked_fill_(at > positions[:, None, None], -torch.inf)
                attended[span] = scores.softmax(-1) @ keys[:, : spec.kv_lora_rank]
            start += query_count
        project_values(attended, weights, out)
