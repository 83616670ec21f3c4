"""Choosing a token from logits, on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from outrider_kernels.sampling import reference
from outrider_kernels.sampling.reference import Draw, noise_key

__all__ = ["Draw", "Sample", "noise_key", "sample_for"]

Sample = Callable[[Tensor, Draw], tuple[Tensor, Tensor]]


def sample_for(device: torch.device) -> Sample:
    if device.type == "cuda":
        from outrider_kernels.sampling import fused

        return fused.sample
    return reference.sample
