"""Sparse attention, and the indexer that chooses its keys."""

from outrider_shard.layers.sparse_attention.attention import SparseAttention
from outrider_shard.layers.sparse_attention.compressed import CompressedAttention
from outrider_shard.layers.sparse_attention.latent import SparseLatentAttention

__all__ = ["CompressedAttention", "SparseAttention", "SparseLatentAttention"]
