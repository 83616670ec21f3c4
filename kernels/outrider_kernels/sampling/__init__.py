"""Sampling kernels: Gumbel-max, and the cutoff search behind top-p and typical-p."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.sampling import cpu, reference
from outrider_kernels.sampling.reference import SamplingInputs, noise_key

__all__ = ["Sample", "SamplingInputs", "cutoff", "noise_key", "sample_for"]

Sample = Callable[[Tensor, SamplingInputs], tuple[Tensor, Tensor]]


def sample_for(device: torch.device, fast_paths: FastPaths = frozenset()) -> Sample:
    if device.type == "cuda":
        from outrider_kernels.sampling import fused

        return fused.sample
    library = library_for(fast_paths)
    return reference.sample if library is None else partial(cpu.sample, library)


def cutoff(
    scores: Tensor, weights: Tensor, limits: Tensor, fast_paths: FastPaths = frozenset()
) -> Tensor:
    """Dispatches `reference.cutoff` by device."""
    if scores.is_cuda:
        from outrider_kernels.sampling import search

        return search.cutoff(scores, weights, limits)
    if library := library_for(fast_paths):
        return cpu.cutoff(library, scores, weights, limits)
    return reference.cutoff(scores, weights, limits)
