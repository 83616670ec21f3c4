"""Matrix products for so few rows that reading the weights is all their cost.

What surrounds a product is done in the same kernel, and a kernel starts on its weights while the
one before it is finishing. On the tensor cores it also takes any number of rows, a block to a
program. Every sum then runs over its inputs in order, whatever the tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.ops.reference import RMSNormWeights


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    norm: RMSNormWeights | None = None,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """Write the product to `out`, or add `added_times` of it. All must be contiguous.

    If `out` has half as many columns as `weight` has rows, they are SwiGLU's gates and values.
    Only an `elementwise` tiling takes a `norm`.
    """
    rows, inputs = x.shape
    blocks = triton.cdiv(len(weight), tiling.outputs)
    options = {
        "OUTPUTS": out.shape[1],
        "INPUTS": inputs,
        "GATED": len(weight) > out.shape[1],
        "BLOCK_OUTPUTS": tiling.outputs,
        "BLOCK_INPUTS": tiling.inputs,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **launch_options(dependent),
    }
    common = (x, weight, bias, out, added_times, rows)
    if tiling.elementwise:
        block_rows = triton.next_power_of_2(rows)
        _elementwise[(blocks,)](*common, *(norm or (None, 0.0)), block_rows, **options)
    else:
        bands = triton.cdiv(rows, tiling.rows)
        _on_tensor_cores[(blocks * bands,)](*common, tiling.rows, bands > 1, **options)


@triton.jit(do_not_specialize=["row_count"])
def _elementwise(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    lines = weight_lines(block, OUTPUTS, GATED, BLOCK_OUTPUTS)
    rows = tl.minimum(tl.arange(0, BLOCK_ROWS), row_count - 1)[:, None, None]
    columns = tl.arange(0, BLOCK_INPUTS)[None, None, :]
    weights_ptr = weight_ptr + lines[None, :, None] * INPUTS + columns
    weights = tl.load(weights_ptr, columns < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(DEPENDENT)

    products = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS, BLOCK_INPUTS], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, 1, BLOCK_INPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        following = tl.load(
            weights_ptr + start + BLOCK_INPUTS,
            start + BLOCK_INPUTS + columns < INPUTS,
            0.0,
            eviction_policy="evict_first",
        )
        inside = start + columns < INPUTS
        x = tl.load(x_ptr + rows * INPUTS + start + columns, inside, 0.0).to(tl.float32)
        if norm_ptr is not None:
            squares += x * x
            x *= tl.load(norm_ptr + start + columns, inside, 0.0).to(tl.float32)
        products += weights.to(tl.float32) * x
        weights = following
    y = tl.sum(products, 2)
    if norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(squares, 2) / INPUTS + eps)
    finish(y, block, lines, bias_ptr, out_ptr, added_times, row_count, OUTPUTS, GATED)


@triton.jit(do_not_specialize=["row_count"])
def _on_tensor_cores(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BANDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    if BANDED:
        blocks = ((2 if GATED else 1) * OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
        band, block = place_among(tl.cdiv(row_count, BLOCK_ROWS), blocks)
        x_ptr += band.to(tl.int64) * BLOCK_ROWS * INPUTS
        out_ptr += band.to(tl.int64) * BLOCK_ROWS * OUTPUTS
        row_count -= band * BLOCK_ROWS
    lines = weight_lines(block, OUTPUTS, GATED, BLOCK_OUTPUTS)
    await_inputs(DEPENDENT)

    rows = tl.arange(0, BLOCK_ROWS)[:, None]
    y = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        x = tl.load(x_ptr + rows * INPUTS + columns, (rows < row_count) & (columns < INPUTS), 0.0)
        weights = tl.load(weight_ptr + lines[:, None] * INPUTS + columns, columns < INPUTS, 0.0)
        y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    finish(y, block, lines, bias_ptr, out_ptr, added_times, row_count, OUTPUTS, GATED)


@triton.jit
def place_among(bands: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's band of rows and block of outputs. Programs that run together share both."""
    TOGETHER: tl.constexpr = 16  # bands
    first = tl.program_id(0) // (TOGETHER * blocks) * TOGETHER
    within, count = tl.program_id(0) % (TOGETHER * blocks), tl.minimum(bands - first, TOGETHER)
    return first + within % count, within // count


@triton.jit
def weight_lines(
    block: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr
) -> tl.tensor:
    """The weight's rows for this program, each gate beside its value. The last one repeats."""
    lines = block.to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    if GATED:
        lines = tl.minimum(lines // 2, OUTPUTS - 1) + lines % 2 * OUTPUTS
    else:
        lines = tl.minimum(lines, OUTPUTS - 1)
    return lines


@triton.jit
def finish(
    y: tl.tensor,
    block: tl.tensor,
    lines: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if bias_ptr is not None:
        y += tl.load(bias_ptr + lines).to(tl.float32)[None, :]
    if GATED:
        gates, values = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = activated(gates, values)
    store_product(y, block, out_ptr, added_times, row_count, OUTPUTS)


@triton.jit
def activated(gates: tl.tensor, values: tl.tensor) -> tl.tensor:
    return gates * tl.sigmoid(gates) * values


@triton.jit
def store_product(
    y: tl.tensor,
    block: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    rows = tl.arange(0, y.shape[0])[:, None]
    columns = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    inside = (rows < row_count) & (columns < OUTPUTS)
    if added_times is not None:
        y = y * added_times + tl.load(out_ptr + rows * OUTPUTS + columns, inside).to(tl.float32)
    tl.store(out_ptr + rows * OUTPUTS + columns, y, inside)
