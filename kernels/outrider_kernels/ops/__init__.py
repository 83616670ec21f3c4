"""A layer's work apart from attention: its matrix products, and what surrounds them."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops import reference
from outrider_kernels.ops.reference import HeadNorm, RmsNorm

__all__ = ["HeadNorm", "Ops", "RmsNorm", "ops_for"]


class Ops(Protocol):
    """`reference` documents each op."""

    def project(
        self, x: Tensor, norm: RmsNorm | None, weight: Tensor, bias: Tensor | None, *, gated: bool
    ) -> Tensor: ...

    def project_onto(
        self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float
    ) -> Tensor: ...

    def logits(self, x: Tensor, norm: RmsNorm | None, weight: Tensor) -> Tensor: ...

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: HeadNorm | None,
    ) -> Tensor: ...


def ops_for(device: torch.device, fast_paths: FastPaths = frozenset()) -> Ops:
    if device.type == "cuda":
        from outrider_kernels.ops.cuda import CudaOps

        return CudaOps(fast_paths)
    return reference
