"""GEMM with Hopper's TMA, bit-identical to the tensor-core kernel of `skinny`.

cuBLAS is slightly faster, but not batch-invariant: its order of summing depends on M.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.reference import SoftCap
from outrider_kernels.gemm.skinny import grouped_tile_ids, soft_capped, store_tile
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.fused import activated
from outrider_kernels.norm_rope.reference import GateActivation


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    alpha: float | None = None,
    activation: GateActivation = "silu",
    softcap: SoftCap | None = None,
    pdl: bool = False,
) -> None:
    """As `skinny.gemm`. Rows of `x` and `weight` must start on multiples of 16 bytes."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    block_outputs = tiling.block_n * outputs // len(weight)
    _tma_gemm[(triton.cdiv(rows, tiling.block_m) * triton.cdiv(outputs, block_outputs),)](
        TensorDescriptor.from_tensor(x, [tiling.block_m, tiling.block_k]),
        TensorDescriptor.from_tensor(weight, [block_outputs, tiling.block_k]),
        *(bias, out, alpha, rows),
        N=outputs,
        K=inputs,
        GATED=len(weight) > outputs,
        ACTIVATION=activation,
        SOFTCAP=softcap,
        BLOCK_M=tiling.block_m,
        BLOCK_N=block_outputs,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _tma_gemm(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks = (N + BLOCK_N - 1) // BLOCK_N
    m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), blocks)
    first_row, first = m_block * BLOCK_M, block * BLOCK_N
    pdl_wait(PDL)

    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    values = tl.zeros_like(y)
    for start in range(0, K, BLOCK_K):
        x = x_tiles.load([first_row, start])
        y = tl.dot(x, tl.trans(weight_tiles.load([first, start])), y)
        if GATED:
            values = tl.dot(x, tl.trans(weight_tiles.load([N + first, start])), values)
    if bias_ptr is not None:
        offs_n = tl.minimum(first + tl.arange(0, BLOCK_N), N - 1)[None, :]
        y += tl.load(bias_ptr + offs_n).to(tl.float32)
        if GATED:
            values += tl.load(bias_ptr + N + offs_n).to(tl.float32)
    if GATED:
        y = activated(y, ACTIVATION) * values
    out_ptr += first_row.to(tl.int64) * N
    store_tile(soft_capped(y, SOFTCAP), block, out_ptr, alpha, row_count - first_row, N)
