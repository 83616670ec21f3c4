"""GEMM on quantized weights on a GPU. `tilings` says which kernel takes which shape."""

from typing import Any

from torch import Tensor

from outrider_kernels.gemm.quantized import decoding, eight_bits, inputs, one_row, tiles
from outrider_kernels.gemm.quantized.tilings import tiling_for
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.ops.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

__all__ = ["expanded", "multiply", "tiling_for"]


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`, but that every tiling takes a `norm`."""
    options: dict[str, Any] = {"added_times": added_times, "dependent": dependent}
    if tiling.by_tma:
        codes, scales = inputs.rounded(x, norm, weight, dependent=dependent)
        eight_bits.multiply(codes, scales, weight, bias, out, tiling, **options)
    elif not tiling.elementwise:
        x = inputs.in_planes(x, norm, weight, 16 // weight.bits, dependent=dependent)
        tiles.multiply(x, weight, bias, out, tiling, **options)
    else:
        if weight.order is not None:
            x, norm = inputs.in_planes(x, norm, weight, 1, dependent=dependent), None
        one_row.multiply(x, weight, bias, out, tiling, norm=norm, **options)


def expanded(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, *, dependent: bool
) -> tuple[Tensor, Tensor]:
    """Plain inputs and a plain weight with the same product."""
    plain = decoding.expand(weight, x.dtype)
    if norm is None and weight.order is None and weight.width == weight.inputs:
        return x, plain
    return inputs.in_planes(x, norm, weight, 1, dependent=dependent), plain
