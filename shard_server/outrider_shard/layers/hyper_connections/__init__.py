"""Layers that work on several residual streams: hyper-connections, and n-gram embeddings."""

from outrider_shard.layers.hyper_connections.constrained import ConstrainedHyperConnection
from outrider_shard.layers.hyper_connections.mixer import HyperConnection
from outrider_shard.layers.hyper_connections.ngram_embedding import NGramEmbedding
from outrider_shard.layers.hyper_connections.ngram_table import HashedNGramTable

__all__ = ["ConstrainedHyperConnection", "HashedNGramTable", "HyperConnection", "NGramEmbedding"]
