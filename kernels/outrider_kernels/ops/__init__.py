"""The element-wise work between a layer's matrix products."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.ops import reference
from outrider_kernels.ops.reference import HeadNorm

__all__ = ["HeadNorm", "Ops", "ops_for"]


class Ops(Protocol):
    """`reference` documents each op."""

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]: ...

    def silu_and_mul(self, gate_up: Tensor) -> Tensor: ...

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: HeadNorm | None,
    ) -> Tensor: ...


def ops_for(device: torch.device) -> Ops:
    if device.type == "cuda":
        from outrider_kernels.ops import fused

        return fused
    return reference
