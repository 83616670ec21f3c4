"""A mixture of experts in Triton. No launch depends on the routing, so it can be in a graph.

A pair is a token and one of its experts. Pairs are sorted by expert, and a program multiplies a
band of one expert's pairs. Every sum has a fixed order, whatever the other tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.quantized.decoding import describe
from outrider_kernels.gemm.quantized.gathered import sum_products
from outrider_kernels.gemm.skinny import activated, weight_lines
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.ops.reference import RMSNormWeights, TopKRouting, Weight
from outrider_kernels.quantized import QuantizedWeight

_BLOCK = 1024


def fused_moe(
    onto: Tensor,
    x: Tensor,
    norm: RMSNormWeights,
    scores: Tensor,
    routing: TopKRouting,
    up: Weight,
    down: Weight,
    *,
    roomy: bool = False,
    dependent: bool = False,
) -> Tensor:
    """`roomy` says that the card has Hopper's shared memory."""
    (tokens, width), experts, top_k = x.shape, len(up), routing.top_k
    pairs, block_experts = tokens * top_k, triton.next_power_of_2(experts)
    common = {"EXPERTS": experts, "BLOCK_EXPERTS": block_experts, **launch_options(dependent)}
    y, shares = torch.empty_like(x), x.new_empty(pairs, dtype=torch.float32)
    choices = x.new_empty(pairs, dtype=torch.int32)
    _route[(tokens,)](
        *(x, *norm, scores, y, choices, shares, *routing, width, triton.next_power_of_2(width)),
        **common,
    )

    is_plain = isinstance(up, Tensor) and isinstance(down, Tensor)
    tiling = _tiling(pairs // experts, x.itemsize, roomy=roomy, is_plain=is_plain)
    order, counts, bands = None, None, pairs
    if tokens > 1:  # a lone token's pairs are a band each
        order, counts = torch.empty_like(choices), choices.new_empty(experts)
        bands = min(pairs // tiling.rows + experts, pairs)
        _sort[(experts,)](choices, pairs, order, counts, _BLOCK, **launch_options(dependent))
    for stack, gated in ((up, True), (down, False)):
        if isinstance(stack, QuantizedWeight):
            weight, layout = stack.codes.view(torch.int8), describe(stack)
            layout["inputs_ptr"] = stack.order
        else:
            weight, layout = stack, {}
        rows, y = y, y.new_empty(pairs, weight.shape[1] // (1 + gated))
        _multiply[(bands * triton.cdiv(weight.shape[1], tiling.outputs),)](
            *(rows, weight, y, choices, order, counts),
            PAIRS_PER_ROW=top_k if gated else 1,
            OUTPUTS=y.shape[1],
            INPUTS=rows.shape[1],
            GATED=gated,
            BLOCK_ROWS=tiling.rows,
            BLOCK_OUTPUTS=tiling.outputs,
            BLOCK_INPUTS=tiling.inputs,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **layout,
            **common,
        )
    _combine[(tokens, triton.cdiv(width, _BLOCK))](
        y, shares, onto, top_k, width, _BLOCK, **launch_options(dependent)
    )
    return onto


def _tiling(pairs_each: int, itemsize: int, *, roomy: bool, is_plain: bool) -> Tiling:
    if roomy and itemsize == 2 and not is_plain and pairs_each < 16:
        return Tiling(64, 128, 4, 4, rows=16)
    if not (roomy and is_plain) or itemsize > 2:
        return Tiling(64, 128 // itemsize, 4, 3, rows=16 if pairs_each < 8 else 64)
    if pairs_each < 8:
        return Tiling(64, 128, 4, 4, rows=16)
    return Tiling(128, 64, 4, 4) if pairs_each < 64 else Tiling(256, 64, 8, 4, rows=128)


@triton.jit
def _route(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    scores_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    CHOSEN: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It also norms the token, which saves a launch."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    gains = tl.load(norm_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    await_inputs(DEPENDENT)
    x = tl.load(x_ptr + token * WIDTH + columns, columns < WIDTH, 0.0)
    experts = tl.arange(0, BLOCK_EXPERTS)
    scores = tl.load(scores_ptr + token * EXPERTS + experts, experts < EXPERTS, float("-inf"))
    tl.store(normed_ptr + token * WIDTH + columns, normed(x, gains, eps, WIDTH), columns < WIDTH)

    scores = tl.where(scores == scores, scores.to(tl.float32), float("-inf"))
    others, own = scores[None, :], scores[:, None]
    ahead = (others > own) | ((others == own) & (experts[None, :] < experts[:, None]))
    ranks = tl.sum(ahead.to(tl.int32), 1)
    weights = tl.exp(scores - tl.max(scores))
    if RENORMALIZES:
        weights = tl.where(ranks < CHOSEN, weights, 0.0)
    tl.store(choices_ptr + token * CHOSEN + ranks, experts, ranks < CHOSEN)
    tl.store(shares_ptr + token * CHOSEN + ranks, weights / tl.sum(weights), ranks < CHOSEN)


@triton.jit(do_not_specialize=["pair_count"])
def _sort(
    choices_ptr: tl.tensor,
    pair_count: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    expert, earlier = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        earlier += (tl.load(choices_ptr + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    order_ptr += tl.sum(earlier)
    count = 0
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        is_own = tl.load(choices_ptr + pairs, pairs < pair_count, -1) == expert
        tl.store(order_ptr + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit
def _multiply(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    choices_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
    scales_ptr: tl.tensor = None,
    zeros_ptr: tl.tensor = None,
    table_ptr: tl.tensor = None,
    inputs_ptr: tl.tensor = None,
    FORM: tl.constexpr = None,
    WIDTH: tl.constexpr = None,
    GROUP: tl.constexpr = None,
) -> None:
    LINES: tl.constexpr = (2 if GATED else 1) * OUTPUTS
    BLOCKS: tl.constexpr = (LINES + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    band, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    places = tl.arange(0, BLOCK_ROWS)
    await_inputs(DEPENDENT)
    if order_ptr is None:
        expert, pairs, used = tl.load(choices_ptr + band), band + 0 * places, places == 0
    else:
        experts = tl.arange(0, BLOCK_EXPERTS)
        counts = tl.load(counts_ptr + experts, experts < EXPERTS, 0)
        bands = tl.cdiv(counts, BLOCK_ROWS)
        is_before = tl.cumsum(bands, 0) <= band
        expert = tl.sum(is_before.to(tl.int32))
        if expert >= EXPERTS:
            return
        places += (band - tl.sum(tl.where(is_before, bands, 0))) * BLOCK_ROWS
        used = places < tl.load(counts_ptr + expert)
        pairs = tl.load(order_ptr + tl.sum(tl.where(is_before, counts, 0)) + places, used, 0)

    rows = (pairs // PAIRS_PER_ROW).to(tl.int64)[:, None]
    lines = expert.to(tl.int64) * LINES + weight_lines(block, OUTPUTS, GATED, BLOCK_OUTPUTS)
    if FORM is None:
        y = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
        for start in range(0, INPUTS, BLOCK_INPUTS):
            columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
            x = tl.load(x_ptr + rows * INPUTS + columns, used[:, None] & (columns < INPUTS), 0.0)
            weights = tl.load(weight_ptr + lines[:, None] * INPUTS + columns, columns < INPUTS, 0.0)
            y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    else:
        y = sum_products(
            x_ptr + rows * INPUTS, used[:, None], lines, expert, weight_ptr,
            scales_ptr, zeros_ptr, table_ptr, inputs_ptr, FORM, WIDTH, GROUP, INPUTS, BLOCK_INPUTS,
        )  # fmt: skip
    if GATED:
        gates, values = tl.split(tl.reshape(y, [BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2]))
        y = activated(gates, values)
    outputs = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    at = pairs.to(tl.int64)[:, None] * OUTPUTS + outputs
    tl.store(out_ptr + at, y, used[:, None] & (outputs < OUTPUTS))


@triton.jit
def _combine(
    y_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(onto_ptr + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = token * CHOSEN + place
        y = tl.load(y_ptr + pair * WIDTH + columns, columns < WIDTH, 0.0)
        total += y.to(tl.float32) * tl.load(shares_ptr + pair)
    tl.store(onto_ptr + token * WIDTH + columns, total, columns < WIDTH)
