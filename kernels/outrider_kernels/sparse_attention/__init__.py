"""Sparse attention: an indexer scores blocks of keys, and each query attends to its best blocks."""

from typing import Protocol

from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.reference import (
    IndexerSpec,
    IndexerWeights,
    TorchSparseAttention,
)

__all__ = ["IndexerSpec", "IndexerWeights", "SparseAttentionOps", "sparse_attention_for"]


class SparseAttentionOps(Protocol):
    """One device's implementation. Both caches' pages may lie any distance apart."""

    def index(
        self,
        projected: Tensor,
        weights: IndexerWeights,
        cos_sin: Tensor,
        block_cos_sin: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
    ) -> Tensor:
        """Caches the indexer's keys, compresses each completed block, and returns its queries.

        projected: [tokens, heads + 1, head_dim], the queries and then the key.
        cos_sin: [tokens, any width] in float32. Each half starts with the rotated channels' values.
        block_cos_sin: the same, for the position at which each token's block starts.
        """

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        index_queries: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        """Each query attends to its best complete blocks, and to its own if that is incomplete.

        queries: [tokens, query_heads, head_dim]; tokens may lie any distance apart.
        cache: [2, pages, page_tokens, kv_heads, head_dim], with the queries' own keys and values.
        max_kv_count: above every position.
        """


def sparse_attention_for(
    spec: AttentionSpec, indexer: IndexerSpec, fast_paths: FastPaths
) -> SparseAttentionOps:
    if spec.device.type != "cuda":
        return TorchSparseAttention(spec, indexer)
    from outrider_kernels.sparse_attention.fused import FusedSparseAttention

    return FusedSparseAttention(spec, indexer, fast_paths)
