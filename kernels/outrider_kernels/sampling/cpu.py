"""Sampling on an x86 CPU. `reference` documents each function."""

import torch
from torch import Tensor

from outrider_kernels.cpu import Library
from outrider_kernels.sampling.reference import SamplingInputs


def sample(library: Library, logits: Tensor, inputs: SamplingInputs) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()
    tokens = logits.new_empty(len(logits), dtype=torch.int64)
    logprobs = logits.new_empty(len(logits))
    settings = (one.contiguous() for one in inputs)
    library.call("sample", logits, *logits.shape, *settings, tokens, logprobs)
    return tokens, logprobs


def cutoff(library: Library, scores: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    scores, weights, limits = (one.float().contiguous() for one in (scores, weights, limits))
    out = scores.new_empty(len(scores), 1)
    library.call("cutoff", scores, weights, *scores.shape, limits, out)
    return out
