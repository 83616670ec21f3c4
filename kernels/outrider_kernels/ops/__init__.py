"""The ops of a layer apart from paged attention (GEMM, norms, RoPE, MoE), dispatched by device."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.gemm.reference import SoftCap, Weight
from outrider_kernels.moe.reference import Activation, Experts, Router, TopKRouting
from outrider_kernels.norm_rope.reference import (
    Branch,
    GateActivation,
    LayerNormWeights,
    PlainActivation,
    QKNorm,
    RMSNormWeights,
)
from outrider_kernels.ops import reference
from outrider_kernels.ops.cpu import CpuOps

__all__ = [
    "Activation", "Experts", "LayerNormWeights", "Ops", "PackedWeight", "PlainActivation", "QKNorm",
    "RMSNormWeights", "SoftCap", "TopKRouting", "ops_for",
]  # fmt: skip

PackedWeight = Any  # from `pack`; only the same `Ops` can use it


class Ops(Protocol):
    """One device's implementation of the ops. Each family's `reference.py` documents them."""

    def pack(self, weight: Weight, *, gated: bool = False) -> PackedWeight: ...

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: PackedWeight,
        bias: Tensor | None,
        *,
        gated: bool,
    ) -> Tensor: ...

    def linear_activated(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: PackedWeight,
        bias: Tensor | None,
        activation: PlainActivation,
    ) -> Tensor: ...

    def linear_geglu(
        self, x: Tensor, norm: RMSNormWeights | None, weight: PackedWeight, bias: Tensor | None
    ) -> Tensor: ...

    def linear_add(
        self, residual: Tensor, x: Tensor, weight: PackedWeight, bias: Tensor | None, scale: float
    ) -> Tensor: ...

    def logits(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: PackedWeight,
        bias: Tensor | None = None,
    ) -> Tensor: ...

    def capped_logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: PackedWeight, softcap: SoftCap
    ) -> Tensor: ...

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor: ...

    def layer_norm(
        self, x: Tensor, norm: LayerNormWeights, residual: Tensor | None = None
    ) -> Tensor: ...

    def rms_norm_add(
        self,
        residual: Tensor,
        branches: Sequence[Branch],
        norm: RMSNormWeights,
        scale: Tensor | None = None,
        next_norms: Sequence[RMSNormWeights] = (),
    ) -> list[Tensor]: ...

    def act_and_mul(self, gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor: ...

    def pack_experts(
        self, weights: Iterable[Weight], count: int, *, gated: bool = False
    ) -> PackedWeight: ...

    def fused_moe(
        self,
        residual: Tensor | None,
        x: Tensor,
        norm: RMSNormWeights | None,
        router: Router,
        routing: TopKRouting,
        experts: Experts[PackedWeight],
    ) -> Tensor: ...

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor, *, tanh_approx: bool) -> Tensor: ...

    def encoder_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        starts: Tensor,
        scale: float,
        window: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor: ...

    def rope(
        self, heads: Tensor, cos_sin: Tensor | None, norm: RMSNormWeights | None = None
    ) -> Tensor: ...

    def cache_shape(
        self, pages: int, page_tokens: int, kv_heads: int, head_dim: int
    ) -> tuple[int, ...]: ...

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        query_heads: int | None = None,
    ) -> Tensor: ...


def ops_for(
    device: torch.device, fast_paths: FastPaths = frozenset(), *, invariant: bool = False
) -> Ops:
    """With `invariant`, results are batch-invariant to the bit. PyTorch's fallback is not."""
    if device.type == "cuda":
        from outrider_kernels.ops.cuda import CudaOps

        return CudaOps(fast_paths, invariant=invariant)
    library = library_for(fast_paths)
    return reference if library is None else CpuOps(library)
