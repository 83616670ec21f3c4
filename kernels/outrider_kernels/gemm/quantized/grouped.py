"""The inner loop of MoE's grouped GEMM on quantized weights, which gathers each expert's inputs."""

import triton
import triton.language as tl

from outrider_kernels.gemm.quantized.dequant import decode


@triton.jit
def dequant_dot(
    rows_ptr: tl.tensor,
    used: tl.tensor,
    offs_n: tl.tensor,
    expert: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[rows, len(offs_n)]. `offs_n` indexes the rows of all experts. The codes come as int8."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    if table_ptr is not None:
        table_ptr += expert * 16
    y = tl.zeros([rows_ptr.shape[0], offs_n.shape[0]], tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        columns = start + tl.arange(0, BLOCK_K)[None, :]
        if inputs_ptr is None:
            x = tl.load(rows_ptr + columns, used & (columns < K), 0.0)
        else:
            inputs = tl.load(inputs_ptr + expert * WIDTH + columns, columns < WIDTH, -1)
            x = tl.load(rows_ptr + inputs, used & (inputs >= 0), 0.0)

        if FORMAT == "nibbles":
            pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
            both = tl.load(
                codes_ptr + offs_n[:, None] * (WIDTH // 2) + pairs, pairs < WIDTH // 2, 0
            )
            codes = tl.interleave(both, both >> 4)
        else:
            codes = tl.load(codes_ptr + offs_n[:, None] * WIDTH + columns, columns < WIDTH, 0)
        values = decode(codes, 0, table_ptr, FORMAT)

        if GROUP % BLOCK_K == 0:
            groups = offs_n[:, None] * GROUPS + start // GROUP
        else:
            groups = offs_n[:, None] * GROUPS + tl.minimum(columns // GROUP, GROUPS - 1)
        if zeros_ptr is not None:
            values -= tl.load(zeros_ptr + groups)
        if GROUPS > 1:
            values *= tl.load(scales_ptr + groups)
        y = tl.dot(x, tl.trans(values.to(x.dtype)), y, input_precision="ieee")
    if GROUPS == 1:
        y *= tl.load(scales_ptr + offs_n)[None, :]
    return y
