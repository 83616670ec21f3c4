"""Benchmarks of structured output. See docs/benchmarks.md."""
