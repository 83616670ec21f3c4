"""GEMV on MXFP4 and NVFP4 weights, for a few tokens in bfloat16.

A program has 16 of the weight's rows, and its warps share the inputs. The norm, bias, gated
activation and residual add are fused in.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.gemm.quantized.fp4_rows import (
    STEP_INPUTS,
    dot_rows,
    fp4_args,
    split_for,
    sum_threads,
    thread_ids,
    token_of,
)
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.fused import activated
from outrider_kernels.norm_rope.reference import GateActivation, RMSNormWeights

_MAX_ROWS = 4  # every program reads all the inputs, so past this `fp4_gemm` is faster


def tiling_for(x: Tensor, weight: PackedFp4, fast_paths: FastPaths) -> Tiling | None:
    """None where it does not apply. Here `stages` is the steps whose loads are in flight."""
    if FastPath.FEW_ROWS not in fast_paths or len(x) > _MAX_ROWS or x.dtype != torch.bfloat16:
        return None
    warps = split_for(weight.inputs, 8 if weight.outputs <= 4096 else 4)
    return Tiling(16, STEP_INPUTS * warps, warps, 3, elementwise=True)


def gemm(
    x: Tensor,
    weight: PackedFp4,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    alpha: float | None = None,
    activation: GateActivation = "silu",
    pdl: bool = False,
) -> None:
    """As `skinny.gemm`."""
    _fp4_gemv[(triton.cdiv(weight.outputs, 16),)](
        *(x, bias, out, alpha, len(x), *(norm or (None, 0.0))),
        **fp4_args(weight),
        N=out.shape[1],
        GATED=weight.outputs > out.shape[1],
        ACTIVATION=activation,
        TOKENS=max(triton.next_power_of_2(len(x)), 2),
        WARPS=tiling.warps,
        AHEAD=tiling.stages,
        num_warps=tiling.warps,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _fp4_gemv(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A quad's rows are a gate and its value, or else 8 apart."""
    APART: tl.constexpr = N if GATED else 8
    LAST: tl.constexpr = (2 * N if GATED else N) - 1
    first, sources = tl.program_id(0) * (8 if GATED else 16), (codes_ptr, scales_ptr)
    quads = thread_ids(WARPS)[1]
    outputs, tokens = first + tl.arange(0, 8)[:, None], tl.arange(0, TOKENS)[None, :]
    rows, row_scales, biases = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for half in tl.static_range(2):
        rows += (tl.minimum(first + half * APART + quads, LAST),)
        row_scales += (tl.load(row_scales_ptr + rows[half]),)
        if bias_ptr is not None:
            biases += (tl.load(bias_ptr + tl.minimum(outputs + half * APART, LAST)),)
    x_ptr += tl.minimum(token_of(quads, TOKENS), row_count - 1) * K
    sums = dot_rows(sources, rows, x_ptr, norm_ptr, K, BLOCK, TOKENS, WARPS, AHEAD, PDL)

    out_ptr += tokens * N + outputs
    halves, residuals = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    if alpha is not None:
        for half in tl.static_range(1 if GATED else 2):
            inside = (outputs + 8 * half < N) & (tokens < row_count)
            residuals += (tl.load(out_ptr + 8 * half, inside),)
    sums = sum_threads(sums, row_scales, TOKENS)
    factor = 1.0 if norm_ptr is None else tl.rsqrt(sums[2] / K + eps)
    for half in tl.static_range(2):
        y = sums[half] * factor
        if bias_ptr is not None:
            y += biases[half].to(tl.float32)
        halves += (y,)
    if GATED:
        halves = (activated(halves[0], ACTIVATION) * halves[1],)
    for half in tl.static_range(len(halves)):
        y = halves[half] if alpha is None else halves[half] * alpha + residuals[half].to(tl.float32)
        tl.store(out_ptr + 8 * half, y, (outputs + 8 * half < N) & (tokens < row_count))
