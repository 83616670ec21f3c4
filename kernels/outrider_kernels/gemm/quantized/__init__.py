"""GEMM on quantized weights on a GPU. `tilings` says which kernel takes which shape."""

from typing import Any

from torch import Tensor

from outrider_kernels.gemm.quantized import (
    activations,
    dequant,
    fp8_gemv,
    gemv,
    w8a8,
    w8a8_blocks,
    weight_only,
)
from outrider_kernels.gemm.quantized.tilings import tiling_for
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

__all__ = ["dequantized_operands", "gemm", "tiling_for"]


def gemm(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    alpha: float | None = None,
    pdl: bool = False,
) -> None:
    """As `skinny.gemm`, except that every tiling takes a `norm`."""
    options: dict[str, Any] = {"alpha": alpha, "pdl": pdl}
    if tiling.use_tma:
        codes, scales = activations.quantize_per_token(x, norm, weight, pdl=pdl)
        kernel = w8a8.gemm if weight.group == weight.width else w8a8_blocks.gemm
        kernel(codes, scales, weight, bias, out, tiling, **options)
    elif not tiling.elementwise:
        x = activations.reorder(x, norm, weight, 16 // weight.bits, pdl=pdl)
        weight_only.gemm(x, weight, bias, out, tiling, **options)
    else:
        if weight.order is not None:
            x, norm = activations.reorder(x, norm, weight, 1, pdl=pdl), None
        row_kernel = fp8_gemv.gemm if tiling.converts_fp8 else gemv.gemm
        row_kernel(x, weight, bias, out, tiling, norm=norm, **options)


def dequantized_operands(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, *, pdl: bool
) -> tuple[Tensor, Tensor]:
    """Inputs and a dequantized weight for cuBLAS, with their columns in the same order."""
    plain = dequant.dequantize(weight, x.dtype)
    if norm is None and weight.order is None and weight.width == weight.inputs:
        return x, plain
    return activations.reorder(x, norm, weight, 1, pdl=pdl), plain
