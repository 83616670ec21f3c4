"""Sparse attention, and the indexer that chooses its keys."""

from outrider_shard.layers.sparse_attention.attention import SparseAttention
from outrider_shard.layers.sparse_attention.latent import SparseLatentAttention

__all__ = ["SparseAttention", "SparseLatentAttention"]
