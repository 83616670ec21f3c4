"""Sampling kernels: penalties, masks, top-k, top-p, min-p, typical-p's cutoff, and Gumbel-max."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.cpu.recording import call_whole
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.sampling import cpu, reference
from outrider_kernels.sampling.reference import (
    NO_MASK,
    PenaltySettings,
    SamplingInputs,
    TruncationSettings,
    noise_key,
)

__all__ = [
    "NO_MASK",
    "PenaltySettings",
    "Sample",
    "SamplingInputs",
    "TruncationSettings",
    "apply_masks",
    "cutoff",
    "noise_key",
    "penalize",
    "sample_for",
    "truncate",
]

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


def penalize(
    logits: Tensor, rows: Tensor, lengths: Tensor, history: Tensor, settings: Tensor
) -> None:
    """Dispatches `reference.penalize` by device. It can be captured."""
    if logits.is_cuda:
        from outrider_kernels.sampling import penalties

        penalties.penalize(logits, rows, lengths, history, settings)
    else:
        call_whole(reference.penalize, logits, rows, lengths, history, settings)


def apply_masks(logits: Tensor, slots: Tensor, masks: Tensor) -> None:
    """Dispatches `reference.apply_masks` by device. It can be captured."""
    if logits.is_cuda:
        from outrider_kernels.sampling.masks import apply_masks as in_triton

        in_triton(logits, slots, masks)
    else:
        call_whole(reference.apply_masks, logits, slots, masks)


def truncate(
    logits: Tensor, rows: Tensor, settings: Tensor, fast_paths: FastPaths = frozenset()
) -> None:
    """Dispatches `reference.truncate` by device. It can be captured."""
    if logits.is_cuda:
        from outrider_kernels.sampling import truncation

        truncation.truncate(logits, rows, settings)
    else:
        find_cutoff = partial(cutoff, fast_paths=fast_paths)
        call_whole(partial(reference.truncate, find_cutoff=find_cutoff), logits, rows, settings)
