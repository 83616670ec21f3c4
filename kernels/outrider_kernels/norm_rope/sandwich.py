"""Everything between two blocks of a model with sandwich norms, in one Triton kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.norm_rope.fused import normed, row_options
from outrider_kernels.norm_rope.reference import Branch, RMSNormWeights

_MAX_BRANCHES, _MAX_NEXT_NORMS = 2, 3
_NO_NORM = (None, 0.0)


def rms_norm_add(
    residual: Tensor,
    branches: Sequence[Branch],
    norm: RMSNormWeights,
    scale: Tensor | None = None,
    next_norms: Sequence[RMSNormWeights] = (),
    *,
    pdl: bool = False,
) -> list[Tensor]:
    """As `reference.rms_norm_add`. All must be contiguous."""
    outs = [torch.empty_like(residual) for _ in next_norms]
    args: list[object] = [residual, *norm, scale]
    for x, own in branches:
        args += (x, *(own or _NO_NORM))
    args += (None, *_NO_NORM) * (_MAX_BRANCHES - len(branches))
    for out, next_norm in zip(outs, next_norms, strict=True):
        args += (out, *next_norm)
    args += (None, *_NO_NORM) * (_MAX_NEXT_NORMS - len(outs))
    _rms_norm_add[(len(residual),)](*args, **row_options(residual.shape[1], pdl))
    return outs


@triton.jit
def _rms_norm_add(
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    scale_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_weight_ptr: tl.tensor,
    x_eps: tl.tensor,
    y_ptr: tl.tensor,
    y_weight_ptr: tl.tensor,
    y_eps: tl.tensor,
    a_ptr: tl.tensor,
    a_weight_ptr: tl.tensor,
    a_eps: tl.tensor,
    b_ptr: tl.tensor,
    b_weight_ptr: tl.tensor,
    b_eps: tl.tensor,
    c_ptr: tl.tensor,
    c_weight_ptr: tl.tensor,
    c_eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x and y are the branches, and a, b and c the outputs."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    # Weights come from device memory, so they are all requested before the wait.
    weight = tl.load(weight_ptr + columns, inside, 0.0)
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
    if x_weight_ptr is not None:
        x_weight = tl.load(x_weight_ptr + columns, inside, 0.0)
    if y_weight_ptr is not None:
        y_weight = tl.load(y_weight_ptr + columns, inside, 0.0)
    if a_ptr is not None:
        a_weight = tl.load(a_weight_ptr + columns, inside, 0.0)
    if b_ptr is not None:
        b_weight = tl.load(b_weight_ptr + columns, inside, 0.0)
    if c_ptr is not None:
        c_weight = tl.load(c_weight_ptr + columns, inside, 0.0)
    pdl_wait(PDL)

    residual = tl.load(residual_ptr + offsets, inside, 0.0)
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if y_ptr is not None:
        y = tl.load(y_ptr + offsets, inside, 0.0).to(tl.float32)
    if x_weight_ptr is not None:
        x = normed(x, x_weight, x_eps, WIDTH)
    if y_weight_ptr is not None:
        y = normed(y, y_weight, y_eps, WIDTH)
    if y_ptr is not None:
        x += y
    x = residual + normed(x, weight, eps, WIDTH)
    if scale_ptr is not None:
        x *= scale
    x = x.to(residual.dtype)
    tl.store(residual_ptr + offsets, x, inside)

    if a_ptr is not None:
        x = x.to(tl.float32)
        mean_square = tl.sum(x * x) / WIDTH
        tl.store(a_ptr + offsets, x * tl.rsqrt(mean_square + a_eps) * a_weight, inside)
    if b_ptr is not None:
        tl.store(b_ptr + offsets, x * tl.rsqrt(mean_square + b_eps) * b_weight, inside)
    if c_ptr is not None:
        tl.store(c_ptr + offsets, x * tl.rsqrt(mean_square + c_eps) * c_weight, inside)
