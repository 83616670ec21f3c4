"""Puts our one kernel in place of a transformers model's RMS norms, which take six each."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outrider_kernels.ops import Ops, RMSNormWeights


def fuse_norms(model: Any, ops: Ops) -> None:
    """Only those that give the same result on a trial: classes of one name differ in details."""
    for module in model.modules():
        weight = getattr(module, "weight", None)
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not (type(module).__name__.endswith("RMSNorm") and eps and weight is not None):
            continue
        if weight.ndim != 1 or weight.dtype != model.dtype:
            continue
        # Rows that are off centre, and one that is small enough for eps to count.
        x = torch.linspace(-1, 3, len(weight)) * torch.tensor([[1], [eps**0.5]])
        x, tolerance = x.to(weight), 4 * torch.finfo(weight.dtype).eps
        for gains in (weight.data, weight.data + 1):
            ours = partial(_norm, ops, RMSNormWeights(gains, eps), module.forward)
            with suppress(TypeError, RuntimeError):  # it takes other arguments
                if torch.allclose(ours(x), module(x), rtol=tolerance, atol=1e-6):
                    module.forward = ours
                    break


def _norm(ops: Ops, norm: RMSNormWeights, theirs: Any, x: Tensor, *more: Any, **named: Any) -> Any:
    if more or named or x.dtype != norm.weight.dtype:
        return theirs(x, *more, **named)
    return ops.rms_norm(x.reshape(-1, x.shape[-1]).contiguous(), norm).view(x.shape)
