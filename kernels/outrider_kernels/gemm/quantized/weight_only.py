"""Weight-only quantized GEMM (W4A16, W8A16): dequantizes in registers, for the tensor cores.

It computes the transposed product, since only the left operand can come from registers. Codes are
read as 16-bit words of PACK codes. Each position within the words has a dot of its own, against
deinterleaved inputs, so that no code has to move between threads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.quantized.dequant import HAS_INLINE_ASM, decode, quant_args
from outrider_kernels.gemm.skinny import epilogue, grouped_tile_ids, weight_rows
from outrider_kernels.gemm.split_k import is_last_split, reduce_splits, split_k_args
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.quantized import QuantizedWeight


def gemm(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    alpha: float | None = None,
    pdl: bool = False,
) -> None:
    """As `skinny.gemm`, for an `x` from `reorder`."""
    tiles = tiling.programs(len(x), weight.outputs) // tiling.split_k
    _weight_only_gemm[(tiles, tiling.split_k)](
        *(x, weight.codes.view(torch.int16), bias, out, alpha, len(x)),
        **split_k_args(tiles, tiling.split_k, tiling.block_n * tiling.block_m, x.device),
        **quant_args(weight),
        N=out.shape[1],
        GATED=weight.outputs > out.shape[1],
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(pdl),
    )


@triton.jit(do_not_specialize=["row_count"])
def _weight_only_gemm(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    row_count: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks = ((2 if GATED else 1) * N + BLOCK_N - 1) // BLOCK_N
    m_block, block = grouped_tile_ids(tl.cdiv(row_count, BLOCK_M), blocks)
    first_row = m_block.to(tl.int64) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)[None, :]
    offs_n = weight_rows(block, N, GATED, BLOCK_N)
    pdl_wait(PDL)

    y = dequant_dot(
        x_ptr + rows * WIDTH, rows < row_count, offs_n, tl.program_id(1), words_ptr,
        scales_ptr, zeros_ptr, table_ptr, None, FORMAT, WIDTH, GROUP, SPLIT_K, BLOCK_K,
    )  # fmt: skip
    if SPLIT_K > 1:
        tile = tl.program_id(0)
        if not is_last_split(y, tile, tl.program_id(1), partials_ptr, arrivals_ptr, SPLIT_K):
            return
        y = reduce_splits(y, tile, partials_ptr, arrivals_ptr, SPLIT_K)
    if GROUP == WIDTH:
        y *= tl.load(scales_ptr + offs_n)[:, None]
    out_ptr += first_row * N
    y = tl.trans(y)
    epilogue(y, block, offs_n, bias_ptr, out_ptr, alpha, row_count - first_row, N, GATED)


@triton.jit
def dequant_dot(
    rows_ptr: tl.tensor,
    used: tl.tensor,
    offs_n: tl.tensor,
    split: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    SPLIT_K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The weight's rows `offs_n` times the `used` inputs at `rows_ptr`, both [1, rows].

    The inputs are from `reorder`, or else gathered by `inputs_ptr`, which is the weight's `order`.
    Per-channel scales are left to the caller.
    """
    PACK: tl.constexpr = 4 if FORMAT == "nibbles" else 2
    WORDS: tl.constexpr = WIDTH // PACK
    STEP: tl.constexpr = BLOCK_K // PACK
    SPAN: tl.constexpr = (WORDS + SPLIT_K * STEP - 1) // (SPLIT_K * STEP) * STEP
    GROUPS: tl.constexpr = WIDTH // GROUP
    dtype: tl.constexpr = rows_ptr.dtype.element_ty
    IS_INT4: tl.constexpr = PACK == 4 and table_ptr is None
    first = split * SPAN
    y = tl.zeros([offs_n.shape[0], rows_ptr.shape[1]], tl.float32)
    for offset in range(0, SPAN, STEP):
        offs = first + offset + tl.arange(0, STEP)
        inside = (offs < WORDS) | (SPAN * SPLIT_K == WORDS)
        words = tl.load(words_ptr + offs_n[:, None] * WORDS + offs[None, :], inside[None, :], 0)
        scales, zeros, start = 1.0, 0.0, (first + offset) * PACK
        if GROUPS > 1:
            scales = _load_per_group(scales_ptr, offs_n, start, GROUP, GROUPS, STEP, PACK)
        if zeros_ptr is not None:
            zeros = _load_per_group(zeros_ptr, offs_n, start, GROUP, GROUPS, STEP, PACK)
        for sub in tl.static_range(PACK):
            if inputs_ptr is None:
                x = tl.load(rows_ptr + (sub * WORDS + offs[:, None]), inside[:, None] & used, 0.0)
            else:
                inputs = tl.load(inputs_ptr + PACK * offs + sub, inside, -1)[:, None]
                x = tl.load(rows_ptr + inputs, (inputs >= 0) & used, 0.0)
            if HAS_INLINE_ASM and IS_INT4 and dtype != tl.float32:
                values = _decode_int4x2(words, sub, zeros, dtype) * tl.cast(scales, dtype)
            else:
                values = ((decode(words, sub, table_ptr, FORMAT) - zeros) * scales).to(dtype)
            y = tl.dot(values, x, y, input_precision="ieee")
    return y


@triton.jit
def _load_per_group(
    by_group_ptr: tl.tensor,
    offs_n: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    WORDS: tl.constexpr,
    PACK: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points, [len(offs_n), WORDS], from column `start`. One load per run."""
    RUN: tl.constexpr = WORDS if GROUPS == 1 else min((GROUP & -GROUP) // PACK, WORDS)
    groups = tl.minimum((start + RUN * PACK * tl.arange(0, WORDS // RUN)) // GROUP, GROUPS - 1)
    per_run = tl.load(by_group_ptr + offs_n[:, None] * GROUPS + groups[None, :])
    per_word = tl.broadcast_to(per_run[:, :, None], offs_n.shape[0], WORDS // RUN, RUN)
    return tl.reshape(per_word, offs_n.shape[0], WORDS)


@triton.jit
def _decode_int4x2(
    words: tl.tensor, INDEX: tl.constexpr, zeros: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """As `decode` for INT4, minus the zero points: two codes at a time, in 16 bits."""
    BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024  # whose last bit counts 1
    BITS: tl.constexpr = "0x43004300" if dtype == tl.bfloat16 else "0x64006400"
    SHIFT: tl.constexpr = ("0", "4", "8", "12")[INDEX]
    biased = tl.inline_asm_elementwise(  # words >> SHIFT & 15 | BITS
        "shr.u32 $0, $1, " + SHIFT + "; lop3.b32 $0, $0, 0x000f000f, " + BITS + ", 0xea;",
        "=r,r", [words], dtype.value, is_pure=True, pack=2,
    )  # fmt: skip
    return biased - tl.cast(zeros + (BASE + 8), dtype)
