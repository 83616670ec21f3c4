"""`Ops` on a GPU: chooses between our Triton kernels and cuBLAS."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.encoder_attention.fused import encoder_attention
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm import quantized, skinny, tma
from outrider_kernels.gemm.fp4_layout import PackedFp4, pack_fp4
from outrider_kernels.gemm.quantized import fp4_gemm, fp4_gemv
from outrider_kernels.gemm.reference import SoftCap, Weight
from outrider_kernels.gemm.tilings import (
    Tiling,
    capped_logits_tiling_for,
    invariant_tiling_for,
    tiling_for,
)
from outrider_kernels.moe.combine import sigmoid_gate
from outrider_kernels.moe.fused import fused_moe
from outrider_kernels.moe.reference import Experts, Router, TopKRouting
from outrider_kernels.norm_rope import fused, sandwich
from outrider_kernels.norm_rope.layer_norm import layer_norm
from outrider_kernels.norm_rope.reference import (
    Branch,
    GateActivation,
    LayerNormWeights,
    PlainActivation,
    QKNorm,
    RMSNormWeights,
    activate,
)
from outrider_kernels.ops import reference
from outrider_kernels.quantized import Fp4Weight, QuantizedWeight

_Packed = Tensor | QuantizedWeight | PackedFp4  # what `pack` gives


class CudaOps:
    """Small batches take one fused GEMM kernel; larger ones, cuBLAS and element-wise kernels."""

    embed = staticmethod(reference.embed)
    gelu = staticmethod(reference.gelu)
    cache_shape = staticmethod(reference.cache_shape)
    encoder_attention = staticmethod(encoder_attention)

    def __init__(self, fast_paths: FastPaths, *, invariant: bool = False) -> None:
        self._invariant = invariant
        self._fast_paths = fast_paths
        self._pdl = FastPath.DEPENDENT_LAUNCH in fast_paths

    def pack(self, weight: Weight, *, gated: bool = False) -> Weight:
        if isinstance(weight, Fp4Weight):
            return pack_fp4(weight)
        return weight.with_scale_rows() if isinstance(weight, QuantizedWeight) else weight

    def pack_experts(self, weights: Iterable[Weight], count: int, *, gated: bool = False) -> Weight:
        # One at a time, so that no layer is held in two layouts.
        each = (pack_fp4(one) if isinstance(one, Fp4Weight) else one for one in weights)
        is_stacked = isinstance(weights, Tensor | QuantizedWeight)
        return self.pack(reference.pack_experts(weights if is_stacked else each, count))

    def linear(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: _Packed,
        bias: Tensor | None,
        *,
        gated: bool,
    ) -> Tensor:
        if tiling := self._tiling_for(x, weight):
            out = x.new_empty(len(x), len(weight) // (2 if gated else 1))
            return self._gemm(x, norm, weight, bias, out, tiling)
        y = functional.linear(*self._for_cublas(x, norm, weight), bias)
        return fused.silu_and_mul(y, pdl=self._pdl) if gated else y

    def linear_activated(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: _Packed,
        bias: Tensor | None,
        activation: PlainActivation,
    ) -> Tensor:
        return activate(self.linear(x, norm, weight, bias, gated=False), activation)

    def linear_geglu(
        self, x: Tensor, norm: RMSNormWeights | None, weight: _Packed, bias: Tensor | None
    ) -> Tensor:
        tiling = self._tiling_for(x, weight)
        is_fp4_gemv = isinstance(weight, PackedFp4) and tiling and tiling.elementwise
        if tiling and (isinstance(weight, Tensor) or is_fp4_gemv):
            out = x.new_empty(len(x), len(weight) // 2)
            return self._gemm(x, norm, weight, bias, out, tiling, activation="gelu_tanh")
        gates, values = self.linear(x, norm, weight, bias, gated=False).chunk(2, 1)
        return self.act_and_mul(gates, values, "gelu_tanh")

    def linear_add(
        self, residual: Tensor, x: Tensor, weight: _Packed, bias: Tensor | None, scale: float
    ) -> Tensor:
        if tiling := self._tiling_for(x, weight):
            return self._gemm(x, None, weight, bias, residual, tiling, scale)
        x, plain = self._for_cublas(x, None, weight)
        if bias is None:
            return residual.addmm_(x, plain.T, alpha=scale)
        return residual.add_(functional.linear(x, plain, bias), alpha=scale)

    def logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: _Packed, bias: Tensor | None = None
    ) -> Tensor:
        # Rounding logits to 16 bits would create ties.
        if tiling := self._tiling_for(x, weight):
            out = x.new_empty(len(x), len(weight), dtype=torch.float32)
            return self._gemm(x, norm, weight, bias, out, tiling)
        x, plain = self._for_cublas(x, norm, weight)
        if x.dtype == torch.float32:
            return functional.linear(x, plain, bias)
        out = torch.mm(x, plain.T, out_dtype=torch.float32)
        return out if bias is None else out.add_(bias)

    def capped_logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: _Packed, softcap: SoftCap
    ) -> Tensor:
        if isinstance(weight, Tensor):
            tiling = self._tiling_for(x, weight)
            if tiling := tiling or capped_logits_tiling_for(weight, self._fast_paths):
                out = x.new_empty(len(x), len(weight), dtype=torch.float32)
                return self._gemm(x, norm, weight, None, out, tiling, softcap=softcap)
        return softcap.apply(self.logits(x, norm, weight))

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return fused.rms_norm(x, norm, pdl=self._pdl)

    def layer_norm(
        self, x: Tensor, norm: LayerNormWeights, residual: Tensor | None = None
    ) -> Tensor:
        return layer_norm(x, norm, residual, pdl=self._pdl)

    def rms_norm_add(
        self,
        residual: Tensor,
        branches: Sequence[Branch],
        norm: RMSNormWeights,
        scale: Tensor | None = None,
        next_norms: Sequence[RMSNormWeights] = (),
    ) -> list[Tensor]:
        return sandwich.rms_norm_add(residual, branches, norm, scale, next_norms, pdl=self._pdl)

    def act_and_mul(self, gates: Tensor, values: Tensor, activation: GateActivation) -> Tensor:
        return fused.act_and_mul(gates, values, activation, pdl=self._pdl)

    def fused_moe(
        self,
        residual: Tensor | None,
        x: Tensor,
        norm: RMSNormWeights | None,
        router: Router,
        routing: TopKRouting,
        experts: Experts[Weight],
    ) -> Tensor:
        paths, invariant = self._fast_paths, self._invariant
        return fused_moe(residual, x, norm, router, routing, experts, paths, invariant=invariant)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return sigmoid_gate(x, gates, pdl=self._pdl)

    def rope(
        self, heads: Tensor, cos_sin: Tensor | None, norm: RMSNormWeights | None = None
    ) -> Tensor:
        return fused.rope(heads, cos_sin, norm, pdl=self._pdl)

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        query_heads: int | None = None,
    ) -> Tensor:
        return fused.rope_and_cache(qkv, cache, slots, cos_sin, norm, query_heads, pdl=self._pdl)

    def _tiling_for(self, x: Tensor, weight: _Packed) -> Tiling | None:
        """None selects cuBLAS."""
        paths, invariant = self._fast_paths, self._invariant
        if isinstance(weight, PackedFp4):
            if not invariant and (tiling := fp4_gemv.tiling_for(x, weight, paths)):
                return tiling
            return fp4_gemm.tiling_for(len(x), x.itemsize, weight, paths, invariant=invariant)
        if isinstance(weight, QuantizedWeight):
            return quantized.tiling_for(len(x), x.itemsize, weight, paths, invariant=invariant)
        choose = invariant_tiling_for if self._invariant else tiling_for
        return choose(len(x), weight, self._fast_paths)

    def _gemm(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: _Packed,
        bias: Tensor | None,
        out: Tensor,
        tiling: Tiling,
        alpha: float | None = None,
        **epilogue: Any,
    ) -> Tensor:
        """An `epilogue` is an activation or a soft cap. Most quantized kernels take none."""
        options: dict[str, Any] = {"alpha": alpha, "pdl": self._pdl, **epilogue}
        if isinstance(weight, PackedFp4) and tiling.elementwise:
            fp4_gemv.gemm(x, weight, bias, out, tiling, norm=norm, **options)
        elif isinstance(weight, PackedFp4):
            fp4_gemm.gemm(self._normed(x, norm), weight, bias, out, tiling, **options)
        elif isinstance(weight, QuantizedWeight):
            quantized.gemm(x, weight, bias, out, tiling, norm=norm, **options)
        elif tiling.elementwise:
            skinny.gemm(x, weight, bias, out, tiling, norm=norm, **options)
        else:
            gemm = tma.gemm if tiling.use_tma else skinny.gemm
            gemm(self._normed(x, norm), weight, bias, out, tiling, **options)
        return out

    def _for_cublas(
        self, x: Tensor, norm: RMSNormWeights | None, weight: _Packed
    ) -> tuple[Tensor, Tensor]:
        if isinstance(weight, QuantizedWeight):
            return quantized.dequantized_operands(x, norm, weight, pdl=self._pdl)
        assert isinstance(weight, Tensor), "4-bit floats have a tiling for any number of rows"
        return self._normed(x, norm), weight

    def _normed(self, x: Tensor, norm: RMSNormWeights | None) -> Tensor:
        return x if norm is None else self.rms_norm(x, norm)
