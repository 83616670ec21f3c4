"""`reference`'s functions on an x86 CPU."""

import torch
from torch import Tensor

from outrider_kernels.cpu import Library
from outrider_kernels.sampling.reference import SamplingInputs


def sample(library: Library, logits: Tensor, draw: SamplingInputs) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()
    tokens, logprobs = (
        logits.new_empty(len(logits), dtype=torch.int64),
        logits.new_empty(len(logits)),
    )
    settings = (one.contiguous() for one in draw)
    library.call("sample", logits, *logits.shape, *settings, tokens, logprobs)
    return tokens, logprobs


def cutoff(library: Library, merits: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    merits, weights, limits = (one.float().contiguous() for one in (merits, weights, limits))
    out = merits.new_empty(len(merits), 1)
    library.call("cutoff", merits, weights, *merits.shape, limits, out)
    return out
