"""Benchmarks of speculative decoding. See docs/benchmarks.md."""
