"""The combine stage of MoE: the weighted sum of each token's experts, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe.epilogues import output_weight
from outrider_kernels.moe.reference import Experts, TopKRouting
from outrider_kernels.moe.routing import Routes

_BLOCK = 1024


def combine(
    y: Tensor,
    routes: Routes,
    routing: TopKRouting,
    experts: Experts[Weight],
    residual: Tensor | None,
    *,
    pdl: bool,
) -> Tensor:
    """y: [pairs, hidden], without the experts' down bias and scales. Adds to any `residual`."""
    tokens, width = len(routes.ids), y.shape[1]
    out = y.new_empty(tokens, width) if residual is None else residual
    _combine[(tokens, triton.cdiv(width, _BLOCK))](
        *(y, routes.ids, routes.weights, experts.down_bias, experts.scales, out),
        *(residual is not None, routing, width, _BLOCK),
        **launch_options(pdl),
    )
    return out


def sigmoid_gate(x: Tensor, gates: Tensor, *, pdl: bool) -> Tensor:
    """As `reference.sigmoid_gate`, for a shared expert that runs as dense layers."""
    rows, width = x.shape
    _sigmoid_gate[(rows, triton.cdiv(width, _BLOCK))](
        x, gates, width, _BLOCK, **launch_options(pdl)
    )
    return x


@triton.jit
def _sigmoid_gate(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    x /= 1 + tl.exp(-tl.load(gates_ptr + row).to(tl.float32))
    tl.store(x_ptr + row * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def _combine(
    y_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ADDS: tl.constexpr,
    ROUTING: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SLOTS: tl.constexpr = ROUTING.slots
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if ADDS:
        total = tl.load(out_ptr + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        expert, inside = tl.load(ids_ptr + pair), columns < WIDTH
        if ROUTING.experts_elsewhere > 0:
            expert, inside = tl.maximum(expert, 0), columns < tl.where(expert >= 0, WIDTH, 0)
        y = tl.load(y_ptr + pair * WIDTH + columns, inside, 0.0).to(tl.float32)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + expert * WIDTH + columns, inside, 0.0).to(tl.float32)
        total += y * output_weight(tl.load(weights_ptr + pair), expert, scales_ptr, ROUTING)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)
