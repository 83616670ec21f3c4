"""DeepSeek Sparse Attention (DSA): each query attends to the cached latents of its best tokens."""

from typing import Protocol

from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.latent_attention import LatentAttentionSpec, LatentWeights
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.latent.reference import (
    IndexerInputs,
    KeyNorm,
    TorchSparseLatentAttention,
)
from outrider_kernels.sparse_attention.reference import IndexerSpec

__all__ = ["IndexerInputs", "KeyNorm", "SparseLatentOps", "sparse_latent_attention_for"]


class SparseLatentOps(Protocol):
    """One device's implementation, for an indexer whose blocks are single tokens."""

    def rope_and_cache(self, inputs: IndexerInputs, norm: KeyNorm, index_cache: Tensor) -> None:
        """Rotates the queries in place, and caches the normed and rotated keys.

        index_cache: [pages, page_tokens, head_dim], contiguous.
        """

    def select(
        self,
        queries: Tensor,
        head_weights: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        """Each token's row starts with the KV slots of its best tokens, in the order of positions.

        A score is sum(head_weights * relu(queries @ key)), and of equal ones the earliest win. A
        token among the first `top_blocks` gets all up to itself. The rest of a row is undefined.

        max_kv_count: above every position.
        """

    def attend(
        self,
        queries: Tensor,
        weights: LatentWeights,
        cache: Tensor,
        selected: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        """As `LatentAttentionImpl.run`, but only to the `selected` slots."""


def sparse_latent_attention_for(
    spec: LatentAttentionSpec, indexer: IndexerSpec, fast_paths: FastPaths
) -> SparseLatentOps:
    if spec.device.type != "cuda":
        return TorchSparseLatentAttention(spec, indexer)
    from outrider_kernels.sparse_attention.latent.fused import FusedSparseLatentAttention

    return FusedSparseLatentAttention(spec, indexer, fast_paths)
