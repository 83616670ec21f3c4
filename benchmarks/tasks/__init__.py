"""Benchmarks of the tasks other than generating text."""
