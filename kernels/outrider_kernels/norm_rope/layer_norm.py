"""LayerNorm with a fused residual add, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.norm_rope.fused import row_options
from outrider_kernels.norm_rope.reference import LayerNormWeights


def layer_norm(
    x: Tensor, norm: LayerNormWeights, residual: Tensor | None = None, *, pdl: bool = False
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _layer_norm[(len(x),)](x, residual, *norm, out, **row_options(x.shape[1], pdl))
    return out


@triton.jit
def _layer_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + at, y, inside)
