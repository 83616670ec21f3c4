"""Sparse attention, and the indexer that chooses its keys."""

from outrider_shard.layers.sparse_attention.attention import SparseAttention

__all__ = ["SparseAttention"]
