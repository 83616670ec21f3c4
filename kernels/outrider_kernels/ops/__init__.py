"""A layer's work apart from attention: its matrix products, and what surrounds them."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops import reference
from outrider_kernels.ops.cpu import CpuOps
from outrider_kernels.ops.reference import GateActivation, HeadNorm, RmsNorm, Routing
from outrider_kernels.quantized import Quantized

__all__ = ["HeadNorm", "Matrix", "Ops", "RmsNorm", "Routing", "ops_for"]

Matrix = Any  # what `pack` gives, which only the same `Ops` can use


class Ops(Protocol):
    """`reference` documents each op."""

    def pack(self, weight: Tensor | Quantized, *, gated: bool = False) -> Matrix: ...

    def embed(self, ids: Tensor, weight: Matrix) -> Tensor: ...

    def project(
        self, x: Tensor, norm: RmsNorm | None, weight: Matrix, bias: Tensor | None, *, gated: bool
    ) -> Tensor: ...

    def project_onto(
        self, residual: Tensor, x: Tensor, weight: Matrix, bias: Tensor | None, scale: float
    ) -> Tensor: ...

    def logits(self, x: Tensor, norm: RmsNorm | None, weight: Matrix) -> Tensor: ...

    def rms_norm(self, x: Tensor, norm: RmsNorm) -> Tensor: ...

    def add_normed(self, residual: Tensor, x: Tensor, norm: RmsNorm) -> Tensor: ...

    def gate(self, gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor: ...

    def pack_experts(
        self, weights: Iterable[Tensor | Quantized], count: int, *, gated: bool = False
    ) -> Matrix: ...

    def add_experts(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RmsNorm,
        scores: Tensor,
        routing: Routing,
        up: Matrix,
        down: Matrix,
    ) -> Tensor: ...

    def gelu(self, x: Tensor, *, by_tanh: bool) -> Tensor: ...

    def cache_shape(
        self, pages: int, page_tokens: int, kv_heads: int, head_dim: int
    ) -> tuple[int, ...]: ...

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: HeadNorm | None,
    ) -> Tensor: ...


def ops_for(
    device: torch.device, fast_paths: FastPaths = frozenset(), *, invariant: bool = False
) -> Ops:
    """If `invariant`, a row's result has the same bits in any batch. `reference` cannot do that."""
    if device.type == "cuda":
        from outrider_kernels.ops.cuda import CudaOps

        return CudaOps(fast_paths, invariant=invariant)
    library = library_for(fast_paths)
    return reference if library is None else CpuOps(library)
