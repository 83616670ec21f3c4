"""The ops on a GPU: one kernel each for few rows, and otherwise cuBLAS between `fused` kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm import quantized as coded
from outrider_kernels.gemm import skinny as few_rows
from outrider_kernels.gemm import tma as many_rows
from outrider_kernels.gemm.tilings import Tiling, invariant_tiling_for, tiling_for
from outrider_kernels.moe import fused as experts
from outrider_kernels.norm_rope import fused
from outrider_kernels.ops import reference
from outrider_kernels.ops.reference import (
    GateActivation,
    QKNorm,
    RMSNormWeights,
    TopKRouting,
    Weight,
)
from outrider_kernels.quantized import QuantizedWeight


class CudaOps:
    pack = staticmethod(reference.pack)
    pack_experts = staticmethod(reference.pack_experts)
    embed = staticmethod(reference.embed)
    gelu = staticmethod(reference.gelu)
    cache_shape = staticmethod(reference.cache_shape)

    def __init__(self, fast_paths: FastPaths, *, invariant: bool = False) -> None:
        self._invariant = invariant
        self._fast_paths = fast_paths
        self._dependent = FastPath.DEPENDENT_LAUNCH in fast_paths

    def linear(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Weight,
        bias: Tensor | None,
        *,
        gated: bool,
    ) -> Tensor:
        if tiling := self._tiling_for(x, weight):
            out = x.new_empty(len(x), len(weight) // (2 if gated else 1))
            return self._multiply(x, norm, weight, bias, out, tiling)
        y = functional.linear(*self._for_cublas(x, norm, weight), bias)
        return fused.silu_and_mul(y, dependent=self._dependent) if gated else y

    def linear_add(
        self, residual: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, scale: float
    ) -> Tensor:
        if tiling := self._tiling_for(x, weight):
            return self._multiply(x, None, weight, bias, residual, tiling, scale)
        x, plain = self._for_cublas(x, None, weight)
        if bias is None:
            return residual.addmm_(x, plain.T, alpha=scale)
        return residual.add_(functional.linear(x, plain, bias), alpha=scale)

    def logits(self, x: Tensor, norm: RMSNormWeights | None, weight: Weight) -> Tensor:
        # Rounding them to 16 bits would make ties of tokens that are not tied.
        if tiling := self._tiling_for(x, weight):
            out = x.new_empty(len(x), len(weight), dtype=torch.float32)
            return self._multiply(x, norm, weight, None, out, tiling)
        x, plain = self._for_cublas(x, norm, weight)
        if x.dtype == torch.float32:
            return functional.linear(x, plain)
        return torch.mm(x, plain.T, out_dtype=torch.float32)

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return fused.rms_norm(x, norm, dependent=self._dependent)

    def rms_norm_add(self, residual: Tensor, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return fused.rms_norm(x, norm, onto=residual, dependent=self._dependent)

    def act_and_mul(self, gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor:
        return fused.act_and_mul(gates, values, activation, dependent=self._dependent)

    def fused_moe(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RMSNormWeights,
        scores: Tensor,
        routing: TopKRouting,
        up: Weight,
        down: Weight,
    ) -> Tensor:
        options = {
            "roomy": FastPath.SMALL_BATCHES in self._fast_paths,
            "dependent": self._dependent,
        }
        return experts.fused_moe(onto, x, norm, scores, routing, up, down, **options)

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
    ) -> Tensor:
        return fused.rope_and_cache(qkv, cache, slots, cos_sin, norm, dependent=self._dependent)

    def _tiling_for(self, x: Tensor, weight: Weight) -> Tiling | None:
        """None leaves it to cuBLAS."""
        if isinstance(weight, QuantizedWeight):
            paths, invariant = self._fast_paths, self._invariant
            return coded.tiling_for(len(x), x.itemsize, weight, paths, invariant=invariant)
        choose = invariant_tiling_for if self._invariant else tiling_for
        return choose(len(x), weight, self._fast_paths)

    def _multiply(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Weight,
        bias: Tensor | None,
        out: Tensor,
        tiling: Tiling,
        added_times: float | None = None,
    ) -> Tensor:
        options: dict[str, Any] = {"added_times": added_times, "dependent": self._dependent}
        if isinstance(weight, QuantizedWeight):
            coded.multiply(x, weight, bias, out, tiling, norm=norm, **options)
        elif tiling.elementwise:
            few_rows.multiply(x, weight, bias, out, tiling, norm=norm, **options)
        else:
            multiply = many_rows.multiply if tiling.by_tma else few_rows.multiply
            multiply(self._normed(x, norm), weight, bias, out, tiling, **options)
        return out

    def _for_cublas(
        self, x: Tensor, norm: RMSNormWeights | None, weight: Weight
    ) -> tuple[Tensor, Tensor]:
        if isinstance(weight, QuantizedWeight):
            return coded.expanded(x, norm, weight, dependent=self._dependent)
        return self._normed(x, norm), weight

    def _normed(self, x: Tensor, norm: RMSNormWeights | None) -> Tensor:
        return x if norm is None else self.rms_norm(x, norm)
