"""`few_rows`' product on the tensor cores, to the bit, with its tiles copied by Hopper's TMA.

cuBLAS is a little faster still, but it chooses its order of summing by the number of rows.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.skinny import activated, place_among, store_product
from outrider_kernels.gemm.tilings import Tiling


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`. Rows of `x` and `weight` must start on multiples of 16 bytes."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    block_outputs = tiling.outputs * outputs // len(weight)
    _multiply[(triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, block_outputs),)](
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.inputs]),
        TensorDescriptor.from_tensor(weight, [block_outputs, tiling.inputs]),
        *(bias, out, added_times, rows),
        OUTPUTS=outputs,
        INPUTS=inputs,
        GATED=len(weight) > outputs,
        BLOCK_ROWS=tiling.rows,
        BLOCK_OUTPUTS=block_outputs,
        BLOCK_INPUTS=tiling.inputs,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(dependent),
    )


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    blocks = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    band, block = place_among(tl.cdiv(row_count, BLOCK_ROWS), blocks)
    first_row, first = band * BLOCK_ROWS, block * BLOCK_OUTPUTS
    await_inputs(DEPENDENT)

    y = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    values = tl.zeros_like(y)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        x = x_tiles.load([first_row, start])
        y = tl.dot(x, tl.trans(weight_tiles.load([first, start])), y)
        if GATED:
            values = tl.dot(x, tl.trans(weight_tiles.load([OUTPUTS + first, start])), values)
    if bias_ptr is not None:
        lines = tl.minimum(first + tl.arange(0, BLOCK_OUTPUTS), OUTPUTS - 1)[None, :]
        y += tl.load(bias_ptr + lines).to(tl.float32)
        if GATED:
            values += tl.load(bias_ptr + OUTPUTS + lines).to(tl.float32)
    if GATED:
        y = activated(y, values)
    out_ptr += first_row.to(tl.int64) * OUTPUTS
    store_product(y, block, out_ptr, added_times, row_count - first_row, OUTPUTS)
