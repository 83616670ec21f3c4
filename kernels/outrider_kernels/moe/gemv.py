"""MoE for a few tokens, whose cost is reading their experts: two GEMVs after the router's.

A program is one warp, and finds its experts from the scores itself, so nothing is sorted. The first
kernel has up and the activation. The second has down, the weighted sum and the residual, and with
PDL it loads its weights while the first still runs. Every sum has a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe.chunks import (
    LANES,
    accumulate,
    chunk_args,
    has_whole_chunks,
    load_chunks,
    load_inputs,
    pinned,
)
from outrider_kernels.moe.epilogues import activate, relu2
from outrider_kernels.moe.gemv_down import down_gemv
from outrider_kernels.moe.reference import Experts, TopKRouting
from outrider_kernels.moe.routing import choose_one_expert, router_args
from outrider_kernels.norm_rope.reference import RMSNormWeights
from outrider_kernels.quantized import QuantizedWeight

_MAX_TOKENS = 8
_MAX_ROW = 16384  # beside reading longer ones, a sort costs little


class GemvTiling(NamedTuple):
    """For each kernel, a program's outputs, and the steps whose loads it keeps in flight."""

    up_outputs: int = 2
    up_steps: int = 4
    down_outputs: int = 2
    down_steps: int = 9
    up_registers: int = 128  # the most for a thread, so that more programs fit on an SM
    down_unrolled: int = 32  # more steps take minutes to compile, so they run in a loop


def tiling_for(tokens: int, up: Weight) -> GemvTiling:
    """Tuned on an H100. Quantized experts of several tokens are short of arithmetic, not memory."""
    if not isinstance(up, QuantizedWeight):
        return GemvTiling()
    if tokens > 2:  # more outputs share a program's routing and inputs
        return GemvTiling(4, 2, 4, 5, up_registers=168)
    return GemvTiling(up_steps=2, up_registers=96) if up.bits == 8 else GemvTiling()


def suits(x: Tensor, routing: TopKRouting, experts: Experts[Weight]) -> bool:
    """It reads an expert once for each pair, so few tokens may share one."""
    up, down = experts.up, experts.down
    tokens = triton.next_power_of_2(len(x))  # so that warm-up's sizes compile every variant
    count = len(up) + routing.experts_elsewhere
    if tokens > _MAX_TOKENS or 2 * tokens * routing.top_k > count or x.itemsize != 2:
        return False
    if not (has_whole_chunks(up) and has_whole_chunks(down)):
        return False
    return bool(routing.slots * chunk_args(down)["WIDTH"] <= _MAX_ROW)


def gemv_moe(
    residual: Tensor | None,
    x: Tensor,
    norm: RMSNormWeights | None,
    scores: Tensor,
    routing: TopKRouting,
    experts: Experts[Weight],
    tiling: GemvTiling,
    *,
    pdl: bool,
) -> Tensor:
    """As `reference.fused_moe`, given the router's scores."""
    up, down = experts.up, experts.down
    (tokens, hidden), up_args = x.shape, chunk_args(up)
    halves = 2 if experts.activation.is_gated else 1
    width, outputs = up_args["words_ptr"].shape[1] // halves, 2 * tiling.up_outputs // halves
    wide = x.new_empty(tokens * routing.slots, width)
    out = x.new_empty(x.shape) if residual is None else residual
    common = {
        **router_args(scores, routing, experts),
        "num_warps": 1,
        **launch_options(pdl),
    }
    # Pairs vary fastest, so that those of one expert read the same rows at about the same time.
    _gate_up_gemv[(len(wide), width // outputs)](
        *(x, *(norm or (None, 0.0)), wide, experts.up_bias, experts.activation),
        *(width, hidden, outputs, tiling.up_steps),
        maxnreg=tiling.up_registers,
        **up_args,
        **common,
    )
    down_gemv[(tokens, hidden // tiling.down_outputs)](
        *(wide, out, experts.down_bias, experts.scales, residual is not None),
        *(hidden, width, tiling.down_outputs, tiling.down_steps, tiling.down_unrolled),
        **chunk_args(down),
        **common,
    )
    return out


@triton.jit
def _gate_up_gemv(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    CODES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    scores_ptr: tl.tensor,
    choice_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HELD: tl.constexpr,
    ROUTING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (WIDTH + LANES * CODES - 1) // (LANES * CODES)
    TOP_K: tl.constexpr = ROUTING.top_k
    SLOTS: tl.constexpr = ROUTING.slots
    HALVES: tl.constexpr = 2 if ACTIVATION.is_gated else 1
    pair, first = tl.program_id(0), tl.program_id(1) * OUTPUTS
    token, slot = pair // SLOTS, pair % SLOTS
    expert, scale = HELD + slot - TOP_K, 1.0
    if slot < TOP_K:  # the shared expert's weights need not wait for the router
        if PDL:
            # In this order, so that the next kernel starts only once the scores are written.
            gdc_wait()
            gdc_launch_dependents()
        expert, scale = choose_one_expert(
            scores_ptr, choice_ptr, token, slot, STRIDE, HELD, ROUTING
        )
    if ROUTING.experts_elsewhere > 0 and expert < 0:
        return
    row, sums = expert * HALVES * N + first, (tl.zeros([LANES], tl.float32),) * (HALVES * OUTPUTS)
    if table_ptr is not None:
        table_ptr += 16 * expert
    sources, starts = (words_ptr, scales_ptr, zeros_ptr), CODES * tl.arange(0, LANES)

    loaded = ()  # type: tuple[tl.tensor, ...]
    squares = tl.zeros([LANES], tl.float32)
    for step in tl.static_range(-AHEAD, STEPS):
        if step == 0:
            pdl_wait(PDL)
        if step >= 0:
            columns = starts + step * LANES * CODES
            x = load_inputs(x_ptr + token * K, columns, columns < K, CODES, K)
            if norm_ptr is not None:
                x, squares = _weigh(
                    x, load_inputs(norm_ptr, columns, columns < K, CODES, K), squares
                )
            sums = accumulate(sums, loaded[step], x, 1.0, table_ptr, FORMAT, x_ptr.dtype.element_ty)
        if step + AHEAD < STEPS:
            columns = starts + (step + AHEAD) * LANES * CODES
            chunks = ()  # type: tuple[tl.tensor, ...]
            for half in tl.static_range(HALVES):
                chunks += load_chunks(
                    sources, row + half * N, columns, columns < WIDTH,
                    OUTPUTS, CODES, WIDTH, GROUP, SCALE_ROWS,
                )  # fmt: skip
            loaded += (chunks,)

    if norm_ptr is not None:
        scale *= tl.rsqrt(tl.sum(squares) / K + eps)
    for index in tl.static_range(OUTPUTS):
        halves = ()  # type: tuple[tl.tensor, ...]
        for half in tl.static_range(HALVES):
            y = tl.sum(sums[half * OUTPUTS + index]) * scale
            if bias_ptr is not None:
                y += tl.load(bias_ptr + row + half * N + index).to(tl.float32)
            halves += (y,)
        y = activate(halves[0], y, ACTIVATION) if ACTIVATION.is_gated else relu2(y)
        tl.store(out_ptr + pair * N + first + index, y)


@triton.jit
def _weigh(
    x: tl.tuple, gains: tl.tuple, squares: tl.tensor
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """RMSNorm, but for its scale, which can wait until the sums are done."""
    weighed = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(len(x)):
        squares += x[index] * x[index]
        weighed += (x[index] * gains[index],)
    return weighed, pinned(squares)
