"""Swaps a transformers model's RMS norms, which launch six kernels each, for fused ones."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from outrider_kernels.ops import Ops, RMSNormWeights


class FusedRMSNorm(nn.Module):
    """Runs our kernel in place of `original`, which still takes calls of any other form."""

    def __init__(self, original: nn.Module, norm: RMSNormWeights, ops: Ops) -> None:
        super().__init__()
        self.original, self._norm, self._ops = original, norm, ops

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or x.dtype != self._norm.weight.dtype:
            return self.original(x, *args, **kwargs)
        return self._ops.rms_norm(x.reshape(-1, x.shape[-1]).contiguous(), self._norm).view(x.shape)

    def __getattr__(self, name: str) -> Any:
        """Some models read their norm's `weight` or epsilon."""
        original = super().__getattr__("original")
        return original if name == "original" else getattr(original, name)


def fuse_norms(model: Any, ops: Ops) -> None:
    """Swaps only those that agree on a test input: classes of one name differ in details."""
    for name, module in list(model.named_modules()):
        if not type(module).__name__.endswith("RMSNorm"):
            continue
        weight = getattr(module, "weight", None)
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        if not eps or weight is None or weight.ndim != 1 or weight.dtype != model.dtype:
            continue
        # Rows whose mean is not zero, one of them small enough for eps to count.
        x = torch.linspace(-1, 3, len(weight)) * torch.tensor([[1], [eps**0.5]])
        x, tolerance = x.to(weight), 4 * torch.finfo(weight.dtype).eps
        for scale in (weight.data, weight.data + 1):  # Gemma stores its scale less one
            fused = FusedRMSNorm(module, RMSNormWeights(scale, eps), ops)
            with suppress(TypeError, RuntimeError):  # it takes other arguments
                if torch.allclose(fused(x), module(x), rtol=tolerance, atol=1e-6):
                    model.set_submodule(name, fused)
                    break
