"""Choosing a token from logits, on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from outrider_kernels.sampling import reference
from outrider_kernels.sampling.reference import Draw, noise_key

__all__ = ["Draw", "Sample", "cutoff", "noise_key", "sample_for"]

Sample = Callable[[Tensor, Draw], tuple[Tensor, Tensor]]


def sample_for(device: torch.device) -> Sample:
    if device.type == "cuda":
        from outrider_kernels.sampling import fused

        return fused.sample
    return reference.sample


def cutoff(merits: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    """`reference` documents it."""
    if merits.is_cuda:
        from outrider_kernels.sampling import search

        return search.cutoff(merits, weights, limits)
    return reference.cutoff(merits, weights, limits)
