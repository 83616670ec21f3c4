"""Bidirectional attention over packed sequences, without a KV cache."""
