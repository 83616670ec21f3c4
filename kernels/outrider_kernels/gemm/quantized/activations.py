"""Normalizes, reorders and quantizes activations for the quantized GEMM kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_TILE_ROWS = 128
_QUANT_MAX = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def reorder(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, pack: int, *, pdl: bool
) -> Tensor:
    """[rows, width] in the weight's column order, deinterleaved: 0, pack, 2 * pack, ..., 1, ..."""
    out = x.new_empty(len(x), weight.width)
    _launch(x, norm, weight, out, None, pack, pdl)
    return out


def quantize_per_token(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, *, pdl: bool
) -> tuple[Tensor, Tensor]:
    """[rows, width] in the dtype of the weight's codes, and a scale for each row.

    Uninitialized rows pad it to whole tiles: TMA is far slower on a tile that is out of bounds.
    """
    out = x.new_empty(len(x) + -len(x) % _TILE_ROWS, weight.width, dtype=weight.codes.dtype)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _launch(x, norm, weight, out, scales, 1, pdl)
    return out, scales


def _launch(
    x: Tensor,
    norm: RMSNormWeights | None,
    weight: QuantizedWeight,
    out: Tensor,
    scales: Tensor | None,
    pack: int,
    pdl: bool,
) -> None:
    block = triton.next_power_of_2(weight.width)
    _prepare[(len(x),)](
        *(x, *(norm or (None, 0.0)), weight.order, out, scales),
        *(x.shape[1], weight.width, pack, _QUANT_MAX.get(out.dtype), block),
        num_warps=min(max(block // 512, 1), 16),
        **launch_options(pdl),
    )


@triton.jit
def _prepare(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    PACK: tl.constexpr,
    QUANT_MAX: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if order_ptr is None:
        inputs, inside = columns, columns < K
    else:
        inputs = tl.load(order_ptr + columns, columns < WIDTH, -1)
        inside = inputs >= 0
    if norm_ptr is not None:
        norm_weight = tl.load(norm_ptr + inputs, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    x = tl.load(x_ptr + row * K + inputs, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        x = normed(x, norm_weight, eps, K)
    if QUANT_MAX is not None:
        scale = scale_for(x, QUANT_MAX)
        tl.store(scales_ptr + row, scale)
        x *= 1 / scale
        if out_ptr.dtype.element_ty.is_int():
            x = tl.floor(x + 0.5)
    if PACK == 1:
        tl.store(out_ptr + row * WIDTH + columns, x, columns < WIDTH)
    else:
        offs, pack = tl.arange(0, BLOCK // PACK)[:, None], tl.arange(0, PACK)[None, :]
        at = row * WIDTH + pack * (WIDTH // PACK) + offs
        tl.store(out_ptr + at, tl.reshape(x, [BLOCK // PACK, PACK]), offs < WIDTH // PACK)


@triton.jit
def scale_for(x: tl.tensor, QUANT_MAX: tl.constexpr) -> tl.tensor:
    """Along the first axis. Rounding must not hide a NaN, so that makes the scale infinite."""
    return tl.maximum(tl.max(tl.where(x == x, tl.abs(x), float("inf")), 0), 1e-20) / QUANT_MAX
