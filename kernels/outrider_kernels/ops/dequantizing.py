"""Matrix products on `Quantized` weights in Triton. A tile is decoded to the type of the inputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.ops.few_rows import finish, place_among, weight_lines
from outrider_kernels.ops.tilings import Tiling
from outrider_kernels.quantized import Quantized

_FORMS = {torch.uint8: "nibbles", torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def describe(weight: Quantized) -> dict[str, Any]:
    """The arguments that a kernel hands on to `sum_products`, after the codes."""
    return {
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "table_ptr": weight.table,
        "inputs_ptr": weight.order,
        "FORM": _FORMS[weight.codes.dtype],
        "WIDTH": weight.width,
        "GROUP": weight.group,
    }


def multiply(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`."""
    _multiply[(triton.cdiv(weight.outputs, tiling.outputs) * triton.cdiv(len(x), tiling.rows),)](
        *(x, weight.codes.view(torch.int8), bias, out, added_times, len(x)),
        **describe(weight),
        OUTPUTS=out.shape[1],
        INPUTS=x.shape[1],
        GATED=weight.outputs > out.shape[1],
        BLOCK_ROWS=tiling.rows,
        BLOCK_OUTPUTS=tiling.outputs,
        BLOCK_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(dependent),
    )


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    blocks = ((2 if GATED else 1) * OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    band, block = place_among(tl.cdiv(row_count, BLOCK_ROWS), blocks)
    first_row = band.to(tl.int64) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    lines = weight_lines(block, OUTPUTS, GATED, BLOCK_OUTPUTS)
    await_inputs(DEPENDENT)
    y = sum_products(
        x_ptr + rows * INPUTS, rows < row_count, lines, 0, codes_ptr,
        scales_ptr, zeros_ptr, table_ptr, inputs_ptr, FORM, WIDTH, GROUP, INPUTS, BLOCK_INPUTS,
    )  # fmt: skip
    out_ptr += first_row * OUTPUTS
    finish(y, block, lines, bias_ptr, out_ptr, added_times, row_count - first_row, OUTPUTS, GATED)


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
            codes = tl.interleave(both & 15, both >> 4 & 15).to(tl.int32)
            if table_ptr is None:
                values = (codes - 8).to(tl.float32)
            else:
                values = tl.load(table_ptr + expert * 16 + codes)
        else:
            codes = tl.load(codes_ptr + lines[:, None] * WIDTH + columns, columns < WIDTH, 0)
            values = codes.to(tl.float32) if FORM == "int8" else _from_fp8(codes)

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


@triton.jit
def _from_fp8(codes: tl.tensor) -> tl.tensor:
    """By way of float16's bits, since Triton has no e4m3 on cards before Ada."""
    bits = codes.to(tl.int16) << 7 & -0x4080
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
