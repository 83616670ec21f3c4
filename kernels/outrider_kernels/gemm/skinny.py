"""Skinny GEMM: so few rows that the cost is reading the weights.

The norm, bias, gated activation, soft cap and residual add are fused in, and with PDL a kernel
starts loading its weights while the previous one finishes. The tensor-core kernel also takes any
number of rows, in blocks of BLOCK_M. It sums over K in order whatever the tiling, so it is
batch-invariant.
"""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.reference import SoftCap
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.fused import activated
from outrider_kernels.norm_rope.reference import GateActivation, RMSNormWeights

_SILU = tl.constexpr("silu")  # Triton 3.6 cannot take a plain string as a default


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    alpha: float | None = None,
    activation: GateActivation = "silu",
    softcap: SoftCap | None = None,
    pdl: bool = False,
) -> None:
    """out = x @ weight.T + bias, or out += alpha * that. All must be contiguous.

    If `out` has half as many columns as `weight` has rows, the halves are the gate and up of
    a gated `activation`. Only an `elementwise` tiling takes a `norm`.
    """
    rows, inputs = x.shape
    is_gated = len(weight) > out.shape[1]
    block_n = max(tiling.block_n, 1 + is_gated)  # a program needs both the gate's row and up's
    blocks = triton.cdiv(len(weight), block_n)
    options = {
        "N": out.shape[1],
        "K": inputs,
        "GATED": is_gated,
        "ACTIVATION": activation,
        "SOFTCAP": softcap,
        "BLOCK_N": block_n,
        "BLOCK_K": tiling.block_k,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **launch_options(pdl),
    }
    common = (x, weight, bias, out, alpha, rows)
    if tiling.elementwise:
        block_rows = triton.next_power_of_2(rows)
        _gemv[(blocks,)](*common, *(norm or (None, 0.0)), block_rows, **options)
    else:
        m_blocks = triton.cdiv(rows, tiling.block_m)
        _skinny_gemm[(blocks * m_blocks,)](*common, tiling.block_m, m_blocks > 1, **options)


@triton.jit(do_not_specialize=["row_count"])
def _gemv(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    BLOCK_M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    offs_n = weight_rows(block, N, GATED, BLOCK_N)
    rows = tl.minimum(tl.arange(0, BLOCK_M), row_count - 1)[:, None, None]
    columns = tl.arange(0, BLOCK_K)[None, None, :]
    weights_ptr = weight_ptr + offs_n[None, :, None] * K + columns
    weights = tl.load(weights_ptr, columns < K, 0.0, eviction_policy="evict_first")
    pdl_wait(PDL)

    acc = tl.zeros([BLOCK_M, BLOCK_N, BLOCK_K], tl.float32)
    squares = tl.zeros([BLOCK_M, 1, BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        prefetched = tl.load(
            weights_ptr + start + BLOCK_K,
            start + BLOCK_K + columns < K,
            0.0,
            eviction_policy="evict_first",
        )
        inside = start + columns < K
        x = tl.load(x_ptr + rows * K + start + columns, inside, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += x * x
            x *= tl.load(norm_ptr + start + columns, inside, 0.0).to(tl.float32)
        acc += weights.to(tl.float32) * x
        weights = prefetched
    y = tl.sum(acc, 2)
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares, 2) / K + eps)
    epilogue(y, block, offs_n, bias_ptr, out_ptr, alpha, row_count, N, GATED, ACTIVATION, SOFTCAP)


@triton.jit(do_not_specialize=["row_count"])
def _skinny_gemm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    BLOCK_M: tl.constexpr,
    TILED_M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if TILED_M:
        blocks = ((2 if GATED else 1) * N + BLOCK_N - 1) // BLOCK_N
        m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), blocks)
        x_ptr += m_block.to(tl.int64) * BLOCK_M * K
        out_ptr += m_block.to(tl.int64) * BLOCK_M * N
        row_count -= m_block * BLOCK_M
    offs_n = weight_rows(block, N, GATED, BLOCK_N)
    pdl_wait(PDL)

    rows = tl.arange(0, BLOCK_M)[:, None]
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_ptr + rows * K + columns, (rows < row_count) & (columns < K), 0.0)
        weights = tl.load(weight_ptr + offs_n[:, None] * K + columns, columns < K, 0.0)
        y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    epilogue(y, block, offs_n, bias_ptr, out_ptr, alpha, row_count, N, GATED, ACTIVATION, SOFTCAP)


@triton.jit
def grouped_tile_ids(m_blocks: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's M and N block, in grouped order so that neighbours share the L2 cache."""
    GROUP_M: tl.constexpr = 16  # blocks of rows
    first = tl.program_id(0) // (GROUP_M * blocks) * GROUP_M
    within, count = tl.program_id(0) % (GROUP_M * blocks), tl.minimum(m_blocks - first, GROUP_M)
    return first + within % count, within // count


@triton.jit
def weight_rows(
    block: tl.tensor, N: tl.constexpr, GATED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """This program's rows of the weight, gate and up interleaved, clamped to the last row."""
    offs_n = block.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    if GATED:  # noqa: SIM108
        offs_n = tl.minimum(offs_n // 2, N - 1) + offs_n % 2 * N
    else:
        offs_n = tl.minimum(offs_n, N - 1)
    return offs_n


@triton.jit
def epilogue(
    y: tl.tensor,
    block: tl.tensor,
    offs_n: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr = _SILU,
    SOFTCAP: tl.constexpr = None,
) -> None:
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_n).to(tl.float32)[None, :]
    if GATED:
        gates, values = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = activated(gates, ACTIVATION) * values
    store_tile(soft_capped(y, SOFTCAP), block, out_ptr, alpha, row_count, N)


@triton.jit
def swiglu(gates: tl.tensor, values: tl.tensor) -> tl.tensor:
    return gates * fast_sigmoid(gates) * values


@triton.jit
def fast_sigmoid(x: tl.tensor) -> tl.tensor:
    """A third of `tl.sigmoid`'s instructions, most of which only care for subnormal floats."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def soft_capped(y: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:  # tanh(u) = 2 * sigmoid(2u) - 1
        y = (2 * tl.sigmoid(y * (2 * SOFTCAP.scale / SOFTCAP.cap)) - 1) * SOFTCAP.cap
    return y


@triton.jit
def store_tile(
    y: tl.tensor,
    block: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    N: tl.constexpr,
) -> None:
    rows = tl.arange(0, y.shape[0])[:, None]
    columns = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    inside = (rows < row_count) & (columns < N)
    if alpha is not None:
        y = y * alpha + tl.load(out_ptr + rows * N + columns, inside).to(tl.float32)
    tl.store(out_ptr + rows * N + columns, y, inside)
