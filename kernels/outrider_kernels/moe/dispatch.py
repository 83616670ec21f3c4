"""The dispatch stage of MoE: norms and quantizes each token once, and sorts the pairs by expert.

No token is copied for its experts: the grouped GEMM gathers them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.moe.routing import Routes
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.norm_rope.reference import RMSNormWeights

_QUANT_MAX = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
_SORT_PAIRS = 512  # for each program
_SORT_BLOCKS = 16


class ExpertInputs(NamedTuple):
    """The tokens as the router and the experts read them."""

    x: Tensor  # [tokens, hidden], normed
    codes: Tensor | None  # the same in FP8 or INT8, for W8A8
    scales: Tensor | None  # [tokens], float32: those of the codes
    weights: Tensor | None = None  # [pairs], float32: what multiplies each pair's input


class ExpertBlocks(NamedTuple):
    """The pairs sorted by expert, and cut into blocks that each have one expert. All int32."""

    order: Tensor  # [pairs]: their numbers, token * slots + slot; other ranks' pairs leave a tail
    table: Tensor  # [the most blocks there can be, 4], for `read_block`; the used ones come first


def prepare_inputs(
    x: Tensor,
    norm: RMSNormWeights | None,
    quantize_to: torch.dtype | None,
    counts: Tensor,
    *,
    pdl: bool,
) -> ExpertInputs:
    """It also zeroes `counts` for `route`, which saves a launch."""
    out, codes, scales = None if norm is None else torch.empty_like(x), None, None
    if quantize_to is not None:
        codes = torch.empty_like(x, dtype=quantize_to)
        scales = x.new_empty(len(x), dtype=torch.float32)
    _prepare_inputs[(1 if out is None and codes is None else len(x),)](
        *(x, *(norm or (None, 0.0)), out, codes, scales, counts),
        *(x.shape[1], len(counts), quantize_to and _QUANT_MAX[quantize_to]),
        num_warps=min(max(triton.next_power_of_2(x.shape[1]) // 512, 1), 16),
        **launch_options(pdl),
    )
    return ExpertInputs(x if out is None else out, codes, scales)


def sort_by_expert(routes: Routes, block_m: int, *, pdl: bool) -> ExpertBlocks:
    """The second half of a counting sort; `route` has done the counting."""
    ids, pairs, experts = routes.ids, routes.ids.numel(), len(routes.counts)
    most = min((pairs + experts * (block_m - 1)) // block_m, pairs)
    blocks = ExpertBlocks(ids.new_empty(pairs), ids.new_empty(most, 4))
    _sort_by_expert[(max(triton.cdiv(pairs, _SORT_PAIRS), triton.cdiv(most, _SORT_BLOCKS)),)](
        *(ids, routes.ranks, routes.counts, *blocks, pairs, most, block_m),
        *(experts, _SORT_PAIRS, _SORT_BLOCKS),
        **launch_options(pdl),
    )
    return blocks


@triton.jit
def read_block(table_ptr: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's expert, its first place in `order`, and its number of pairs: 0 if it is unused."""
    table_ptr += 4 * block
    return tl.load(table_ptr), tl.load(table_ptr + 1), tl.load(table_ptr + 2)


@triton.jit
def _prepare_inputs(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    QUANT_MAX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    at, inside = token * WIDTH + columns, columns < WIDTH
    if norm_ptr is not None:
        norm_weight = tl.load(norm_ptr + columns, inside, 0.0).to(tl.float32)
    pdl_wait(PDL)
    if token == 0:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tl.store(counts_ptr + experts, 0, experts < EXPERTS)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        x = normed(x, norm_weight, eps, WIDTH)
        tl.store(out_ptr + at, x, inside)
    if codes_ptr is not None:
        # Rounding must not hide a NaN, so that makes the scale infinite.
        scale = tl.maximum(tl.max(tl.where(x == x, tl.abs(x), float("inf"))), 1e-20) / QUANT_MAX
        tl.store(scales_ptr + token, scale)
        x *= 1 / scale
        if codes_ptr.dtype.element_ty.is_int():
            x = tl.floor(x + 0.5)
        tl.store(codes_ptr + at, x, inside)


@triton.jit(do_not_specialize=["pair_count", "block_count", "block_m"])
def _sort_by_expert(
    ids_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    pair_count: tl.tensor,
    block_count: tl.tensor,
    block_m: tl.tensor,
    EXPERTS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program places a share of the pairs, and describes a share of the blocks."""
    program, experts = tl.program_id(0), tl.arange(0, triton.next_power_of_2(EXPERTS))
    pairs, blocks = program * PAIRS + tl.arange(0, PAIRS), program * BLOCKS + tl.arange(0, BLOCKS)
    pdl_wait(PDL)
    counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
    ids = tl.load(ids_ptr + pairs, pairs < pair_count, -1)
    ranks = tl.load(ranks_ptr + pairs, pairs < pair_count, 0)
    starts = tl.cumsum(counts, 0) - counts
    tl.store(order_ptr + tl.gather(starts, tl.maximum(ids, 0), 0) + ranks, pairs, ids >= 0)

    own_blocks = tl.cdiv(counts, block_m)
    ends = tl.cumsum(own_blocks, 0)
    owners = tl.minimum(tl.sum((ends[None, :] <= blocks[:, None]).to(tl.int32), 1), EXPERTS - 1)
    skipped = (blocks - tl.gather(ends - own_blocks, owners, 0)) * block_m
    sizes = tl.minimum(tl.maximum(tl.gather(counts, owners, 0) - skipped, 0), block_m)
    firsts = tl.where(sizes > 0, tl.gather(starts, owners, 0) + skipped, 0)
    tl.store(table_ptr + 4 * blocks, owners, blocks < block_count)
    tl.store(table_ptr + 4 * blocks + 1, firsts, blocks < block_count)
    tl.store(table_ptr + 4 * blocks + 2, sizes, blocks < block_count)
