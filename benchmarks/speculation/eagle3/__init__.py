"""Trains an EAGLE-3 head for a small Llama on a CPU, and measures it. See docs/benchmarks.md."""
