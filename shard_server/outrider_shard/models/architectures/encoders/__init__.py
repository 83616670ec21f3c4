"""Encoders, for embedding, classifying and reranking."""
