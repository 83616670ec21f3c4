"""Tensor and pipeline parallelism: ranks, process groups and collectives."""
