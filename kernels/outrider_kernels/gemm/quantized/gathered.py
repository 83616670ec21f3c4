"""An expert's product, within `experts`' kernel: each has its own rows, and its order of inputs."""

import triton
import triton.language as tl

from outrider_kernels.gemm.quantized.decoding import value_in


@triton.jit
def sum_products(
    rows_ptr: tl.tensor,
    used: tl.tensor,
    lines: tl.tensor,
    expert: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """[rows, lines]. `lines` count through all the experts. The codes come as int8."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    if table_ptr is not None:
        table_ptr += expert * 16
    y = tl.zeros([rows_ptr.shape[0], lines.shape[0]], tl.float32)
    for start in range(0, WIDTH, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        if inputs_ptr is None:
            x = tl.load(rows_ptr + columns, used & (columns < INPUTS), 0.0)
        else:
            inputs = tl.load(inputs_ptr + expert * WIDTH + columns, columns < WIDTH, -1)
            x = tl.load(rows_ptr + inputs, used & (inputs >= 0), 0.0)

        if FORM == "nibbles":
            pairs = start // 2 + tl.arange(0, BLOCK_INPUTS // 2)[None, :]
            both = tl.load(codes_ptr + lines[:, None] * (WIDTH // 2) + pairs, pairs < WIDTH // 2, 0)
            codes = tl.interleave(both, both >> 4)
        else:
            codes = tl.load(codes_ptr + lines[:, None] * WIDTH + columns, columns < WIDTH, 0)
        values = value_in(codes, 0, table_ptr, FORM)

        if GROUP % BLOCK_INPUTS == 0:
            groups = lines[:, None] * GROUPS + start // GROUP
        else:
            groups = lines[:, None] * GROUPS + tl.minimum(columns // GROUP, GROUPS - 1)
        if zeros_ptr is not None:
            values -= tl.load(zeros_ptr + groups)
        if GROUPS > 1:
            values *= tl.load(scales_ptr + groups)
        y = tl.dot(x, tl.trans(values.to(x.dtype)), y, input_precision="ieee")
    if GROUPS == 1:
        y *= tl.load(scales_ptr + lines)[None, :]
    return y
