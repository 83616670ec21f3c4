"""Products of 8-bit weights and 8-bit inputs, which the tensor cores do twice as fast."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.skinny import activated, place_among, store_product
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.quantized import QuantizedWeight


def multiply(
    x: Tensor,
    x_scales: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`, for what `rounded` gives. A row's sums are alike in any tiling."""
    rows, outputs = out.shape
    halves = weight.outputs // outputs
    codes, box = weight.codes, [tiling.outputs // halves, tiling.inputs]
    if halves == 2:
        codes, box = codes.view(2, outputs, -1), [2, *box]
    _multiply[(tiling.programs(rows, weight.outputs),)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.inputs]),
        TensorDescriptor.from_tensor(codes, box),
        *(x_scales, weight.scales, bias, out, added_times, rows),
        WIDTH=weight.width,
        GROUP=weight.group,
        OUTPUTS=outputs,
        HALVES=halves,
        BLOCK_ROWS=tiling.rows,
        BLOCK_LINES=tiling.outputs,
        BLOCK_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(dependent),
    )


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x_tiles: tl.tensor_descriptor,
    code_tiles: tl.tensor_descriptor,
    x_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    BLOCK_OUTPUTS: tl.constexpr = BLOCK_LINES // HALVES
    GROUPS: tl.constexpr = WIDTH // GROUP
    band, block = place_among(tl.cdiv(row_count, BLOCK_ROWS), tl.cdiv(OUTPUTS, BLOCK_OUTPUTS))
    first_row, first_output = band * BLOCK_ROWS, block * BLOCK_OUTPUTS
    places = tl.arange(0, BLOCK_LINES)
    lines = tl.minimum(first_output + places % BLOCK_OUTPUTS, OUTPUTS - 1).to(tl.int64)
    lines += places // BLOCK_OUTPUTS * OUTPUTS
    scales = tl.load(scales_ptr + lines * GROUPS)
    await_inputs(DEPENDENT)

    SUM: tl.constexpr = tl.int32 if x_tiles.dtype.is_int() else tl.float32
    if GROUPS == 1:
        y = tl.zeros([BLOCK_ROWS, BLOCK_LINES], SUM)
        for start in range(0, WIDTH, BLOCK_INPUTS):
            codes = _lines_at(code_tiles, first_output, start, HALVES, BLOCK_LINES)
            y = tl.dot(x_tiles.load([first_row, start]), tl.trans(codes), y, out_dtype=SUM)
        y = y.to(tl.float32) * scales[None, :]
    else:  # lines as rows, so that a thread needs few of their scales
        turned = tl.zeros([BLOCK_LINES, BLOCK_ROWS], tl.float32)
        for start in range(0, WIDTH, BLOCK_INPUTS):
            codes = _lines_at(code_tiles, first_output, start, HALVES, BLOCK_LINES)
            x = x_tiles.load([first_row, start])
            group = tl.minimum((start + BLOCK_INPUTS) // GROUP, GROUPS - 1)
            following = tl.load(scales_ptr + lines * GROUPS + group)
            turned += tl.dot(codes, tl.trans(x), out_dtype=SUM).to(tl.float32) * scales[:, None]
            scales = following
        y = tl.trans(turned)
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    y *= tl.load(x_scales_ptr + rows, rows < row_count, 0.0)[:, None]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + lines).to(tl.float32)[None, :]
    if HALVES == 2:
        gates, values = tl.split(tl.permute(tl.reshape(y, [BLOCK_ROWS, 2, BLOCK_OUTPUTS]), 0, 2, 1))
        y = activated(gates, values)
    out_ptr += first_row.to(tl.int64) * OUTPUTS
    store_product(y, block, out_ptr, added_times, row_count - first_row, OUTPUTS)


@triton.jit
def _lines_at(
    code_tiles: tl.tensor_descriptor,
    output: tl.tensor,
    column: tl.tensor,
    HALVES: tl.constexpr,
    LINES: tl.constexpr,
) -> tl.tensor:
    """With two halves, the gates and then the values."""
    if HALVES == 2:
        codes = code_tiles.load([0, output, column])
        codes = tl.reshape(codes, [LINES, codes.shape[2]])
    else:
        codes = code_tiles.load([output, column])
    return codes
