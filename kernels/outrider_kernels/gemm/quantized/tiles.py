"""Products on the tensor cores, whose codes are decoded to the type of the inputs.

The weight's lines are a tile's rows, since only those can come from registers. Codes are read as
16-bit words, and a plane is the first code of every word, or the second, and so on: each makes a
product of its own, so that no code has to change its thread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.quantized.decoding import HAS_ASSEMBLY, describe, value_in
from outrider_kernels.gemm.skinny import finish, place_among, weight_lines
from outrider_kernels.gemm.split_k import is_last_part, shared_sums, sum_parts
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.quantized import QuantizedWeight


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    tiling: Tiling,
    *,
    added_times: float | None = None,
    dependent: bool = False,
) -> None:
    """As `few_rows.multiply`, for an `x` from `in_planes`."""
    tiles = tiling.programs(len(x), weight.outputs) // tiling.parts
    _multiply[(tiles, tiling.parts)](
        *(x, weight.codes.view(torch.int16), bias, out, added_times, len(x)),
        **shared_sums(tiles, tiling.parts, tiling.outputs * tiling.rows, x.device),
        **describe(weight),
        OUTPUTS=out.shape[1],
        GATED=weight.outputs > out.shape[1],
        BLOCK_ROWS=tiling.rows,
        BLOCK_OUTPUTS=tiling.outputs,
        BLOCK_INPUTS=tiling.inputs,
        IN_PAIRS=bool(HAS_ASSEMBLY) and weight.is_int4 and x.itemsize == 2,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **launch_options(dependent),
    )


@triton.jit(do_not_specialize=["row_count"])
def _multiply(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    added_times: tl.tensor,
    row_count: tl.tensor,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    table_ptr: tl.tensor,
    PARTS: tl.constexpr,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    PLANES: tl.constexpr = 4 if FORM == "nibbles" else 2
    WORDS: tl.constexpr = WIDTH // PLANES
    STEP: tl.constexpr = BLOCK_INPUTS // PLANES
    SPAN: tl.constexpr = (WORDS + PARTS * STEP - 1) // (PARTS * STEP) * STEP
    GROUPS: tl.constexpr = WIDTH // GROUP
    blocks = ((2 if GATED else 1) * OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    band, block = place_among(tl.cdiv(row_count, BLOCK_ROWS), blocks)
    first_row, first = band.to(tl.int64) * BLOCK_ROWS, tl.program_id(1) * SPAN
    rows = first_row + tl.arange(0, BLOCK_ROWS)[None, :]
    lines = weight_lines(block, OUTPUTS, GATED, BLOCK_OUTPUTS)
    await_inputs(DEPENDENT)

    dtype: tl.constexpr = x_ptr.dtype.element_ty
    y = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for offset in range(0, SPAN, STEP):
        places = first + offset + tl.arange(0, STEP)
        inside = (places < WORDS) | (SPAN * PARTS == WORDS)
        words = tl.load(words_ptr + lines[:, None] * WORDS + places[None, :], inside[None, :], 0)
        scales, zeros, start = 1.0, 0.0, (first + offset) * PLANES
        if GROUPS > 1:
            scales = _of_words(scales_ptr, lines, start, GROUP, GROUPS, STEP, PLANES)
        if zeros_ptr is not None:
            zeros = _of_words(zeros_ptr, lines, start, GROUP, GROUPS, STEP, PLANES)
        for plane in tl.static_range(PLANES):
            at = rows * WIDTH + plane * WORDS + places[:, None]
            x = tl.load(x_ptr + at, inside[:, None] & (rows < row_count), 0.0)
            if IN_PAIRS:
                values = _in_pairs(words, plane, zeros, dtype) * tl.cast(scales, dtype)
            else:
                values = ((value_in(words, plane, table_ptr, FORM) - zeros) * scales).to(dtype)
            y = tl.dot(values, x, y, input_precision="ieee")
    if PARTS > 1:
        tile = tl.program_id(0)
        if not is_last_part(y, tile, tl.program_id(1), parts_ptr, arrivals_ptr, PARTS):
            return
        y = sum_parts(y, tile, parts_ptr, arrivals_ptr, PARTS)
    if GROUPS == 1:
        y *= tl.load(scales_ptr + lines)[:, None]
    out_ptr += first_row * OUTPUTS
    y = tl.trans(y)
    finish(y, block, lines, bias_ptr, out_ptr, added_times, row_count - first_row, OUTPUTS, GATED)


@triton.jit
def _of_words(
    by_group_ptr: tl.tensor,
    lines: tl.tensor,
    start: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    WORDS: tl.constexpr,
    PLANES: tl.constexpr,
) -> tl.tensor:
    """[lines, WORDS] from the column `start`. One load serves a run of words in one group."""
    RUN: tl.constexpr = WORDS if GROUPS == 1 else min((GROUP & -GROUP) // PLANES, WORDS)
    groups = tl.minimum((start + RUN * PLANES * tl.arange(0, WORDS // RUN)) // GROUP, GROUPS - 1)
    of_runs = tl.load(by_group_ptr + lines[:, None] * GROUPS + groups[None, :])
    of_words = tl.broadcast_to(of_runs[:, :, None], lines.shape[0], WORDS // RUN, RUN)
    return tl.reshape(of_words, lines.shape[0], WORDS)


@triton.jit
def _in_pairs(
    words: tl.tensor, PLACE: tl.constexpr, zeros: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """As `value_in` for 4-bit integers, less their zeros: two at a time, and in 16 bits."""
    BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024  # whose last bit counts 1
    BITS: tl.constexpr = "0x43004300" if dtype == tl.bfloat16 else "0x64006400"
    SHIFT: tl.constexpr = ("0", "4", "8", "12")[PLACE]
    raised = tl.inline_asm_elementwise(  # words >> SHIFT & 15 | BITS
        "shr.u32 $0, $1, " + SHIFT + "; lop3.b32 $0, $0, 0x000f000f, " + BITS + ", 0xea;",
        "=r,r", [words], dtype.value, is_pure=True, pack=2,
    )  # fmt: skip
    return raised - tl.cast(zeros + (BASE + 8), dtype)
