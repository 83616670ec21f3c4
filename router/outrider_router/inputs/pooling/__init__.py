"""Requests for embeddings, scores and classes, and how their inputs become tokens."""
