"""Brings a product's inputs into the form that its kernel wants, and norms them on the way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.ops.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_TILE_ROWS = 128
_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def in_planes(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, planes: int, *, dependent: bool
) -> Tensor:
    """[rows, width], by the weight's columns: first every `planes`th, then those after them."""
    out = x.new_empty(len(x), weight.width)
    _launch(x, norm, weight, out, None, planes, dependent)
    return out


def rounded(
    x: Tensor, norm: RMSNormWeights | None, weight: QuantizedWeight, *, dependent: bool
) -> tuple[Tensor, Tensor]:
    """[rows, width] in the type of the weight's codes, and a scale for each row.

    Unwritten rows follow, up to a whole tile: TMA takes far longer over one that reaches outside.
    """
    out = x.new_empty(len(x) + -len(x) % _TILE_ROWS, weight.width, dtype=weight.codes.dtype)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _launch(x, norm, weight, out, scales, 1, dependent)
    return out, scales


def _launch(
    x: Tensor,
    norm: RMSNormWeights | None,
    weight: QuantizedWeight,
    out: Tensor,
    scales: Tensor | None,
    planes: int,
    dependent: bool,
) -> None:
    block = triton.next_power_of_2(weight.width)
    _prepare[(len(x),)](
        *(x, *(norm or (None, 0.0)), weight.order, out, scales),
        *(x.shape[1], weight.width, planes, _LARGEST.get(out.dtype), block),
        num_warps=min(max(block // 512, 1), 16),
        **launch_options(dependent),
    )


@triton.jit
def _prepare(
    x_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    eps: tl.tensor,
    order_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANES: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if order_ptr is None:
        inputs, inside = columns, columns < INPUTS
    else:
        inputs = tl.load(order_ptr + columns, columns < WIDTH, -1)
        inside = inputs >= 0
    if gains_ptr is not None:
        gains = tl.load(gains_ptr + inputs, inside, 0.0).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + row * INPUTS + inputs, inside, 0.0).to(tl.float32)
    if gains_ptr is not None:
        x = normed(x, gains, eps, INPUTS)
    if LARGEST is not None:
        # Rounding must not hide a NaN, so that makes the scale infinite.
        scale = tl.maximum(tl.max(tl.where(x == x, tl.abs(x), float("inf"))), 1e-20) / LARGEST
        tl.store(scales_ptr + row, scale)
        x *= 1 / scale
        if out_ptr.dtype.element_ty.is_int():
            x = tl.floor(x + 0.5)
    if PLANES == 1:
        tl.store(out_ptr + row * WIDTH + columns, x, columns < WIDTH)
    else:
        places, planes = tl.arange(0, BLOCK // PLANES)[:, None], tl.arange(0, PLANES)[None, :]
        at = row * WIDTH + planes * (WIDTH // PLANES) + places
        tl.store(out_ptr + at, tl.reshape(x, [BLOCK // PLANES, PLANES]), places < WIDTH // PLANES)
