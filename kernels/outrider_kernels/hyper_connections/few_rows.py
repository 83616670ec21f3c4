"""Hyper-connections for a few rows: two GEMVs, which load their weights before their inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.hyper_connections.reference import MixWeights, Streams

# The weights that a program holds, and its warps.
DOWN_TILE, UP_TILE = (8192, 4), (8192, 4)


def mix_few_rows(
    streams: Streams, weights: MixWeights, launch: dict[str, bool]
) -> tuple[Tensor, Streams]:
    tokens, count, hidden = streams.values.shape
    rank = weights.up.shape[1]
    sizes = (count, hidden, rank, triton.cdiv(rank + count, 16) * 16)
    block_streams, block_hidden, block_rank = map(triton.next_power_of_2, sizes[:3])
    # Other programs still read the old streams, so the new ones go elsewhere.
    values, normed = torch.empty_like(streams.values), torch.empty_like(streams.values)
    # In the weights' type and aligned, so that both load in one layout and neither is converted.
    partials = values.new_empty(tokens, count, sizes[3])
    outputs = max(DOWN_TILE[0] // block_hidden, 1)
    _down_gemv[(triton.cdiv(rank + count, outputs), count, tokens)](
        *(*streams, weights.norm, weights.eps, weights.down, values, normed, partials),
        *(*sizes, outputs, block_hidden),
        num_warps=DOWN_TILE[1],
        **launch,
    )
    mixed, output = values.new_empty(tokens, hidden), values.new_empty(tokens, hidden)
    gates = weights.norm.new_empty(tokens, count)
    columns = max(UP_TILE[0] // (block_streams * block_rank), 1)
    _up_gemv[(triton.cdiv(hidden, columns), tokens)](
        *(partials, weights.up, normed, mixed, output, gates),
        *(*sizes, block_streams, columns, block_rank),
        num_warps=UP_TILE[1],
        **launch,
    )
    return mixed, Streams(values, output, gates)


@triton.jit
def injected(
    values_ptr: tl.tensor,
    output_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    index: tl.tensor,
    columns: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    """Stream `index` of all tokens' streams with its share of the output, rounded as if stored."""
    x = tl.load(values_ptr + index * HIDDEN + columns, columns < HIDDEN, 0.0)
    if output_ptr is not None:
        output = tl.load(output_ptr + index // STREAMS * HIDDEN + columns, columns < HIDDEN, 0.0)
        x = tl.fma(tl.load(gates_ptr + index), output.to(tl.float32), x.to(tl.float32)).to(x.dtype)
    return x.to(tl.float32)


@triton.jit
def _down_gemv(
    values_ptr: tl.tensor,
    output_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,
    new_values_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    PARTIAL_STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program gives one stream's part of a few outputs. Each repeats that stream's norm."""
    stream, index = tl.program_id(1), tl.program_id(2) * STREAMS + tl.program_id(1)
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, BLOCK_K)[None, :]
    inside, is_output = columns < HIDDEN, outputs < RANK + STREAMS
    at = (outputs[:, None] * STREAMS + stream) * HIDDEN + columns
    weights = tl.load(weight_ptr + at, is_output[:, None] & inside, 0.0)
    norm = tl.load(norm_ptr + stream * HIDDEN + columns, inside, 0.0)
    pdl_wait(PDL)

    x = injected(values_ptr, output_ptr, gates_ptr, index, columns, STREAMS, HIDDEN)
    scale, weighted = tl.rsqrt(tl.sum(x * x) / HIDDEN + eps), x * norm
    y = tl.sum(weights.to(tl.float32) * weighted, 1) * scale
    tl.store(partials_ptr + index * PARTIAL_STRIDE + outputs, y * (1 / STREAMS), is_output)
    if tl.program_id(0) == 0:
        tl.store(new_values_ptr + index * HIDDEN + columns, x, inside)
        tl.store(normed_ptr + index * HIDDEN + columns, weighted * scale, inside)


@triton.jit
def _up_gemv(
    partials_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    output_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    PARTIAL_STRIDE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program mixes a few columns of all streams."""
    token, first = tl.program_id(1), tl.program_id(0) * BLOCK_N
    stream = tl.arange(0, BLOCK_S * BLOCK_N) // BLOCK_N
    column = first + tl.arange(0, BLOCK_S * BLOCK_N) % BLOCK_N
    outputs, is_output = stream * HIDDEN + column, (stream < STREAMS) & (column < HIDDEN)
    streams, ranks = tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK_K)[None, :]
    at = outputs[:, None] * RANK + ranks
    weights = tl.load(weight_ptr + at, is_output[:, None] & (ranks < RANK), 0.0)
    pdl_wait(PDL)

    partials_ptr += (token * STREAMS + streams) * PARTIAL_STRIDE
    partials = tl.load(partials_ptr + ranks, (streams < STREAMS) & (ranks < RANK), 0.0)
    normed = tl.load(normed_ptr + token * STREAMS * HIDDEN + outputs, is_output, 0.0)
    low = tl.sum(partials.to(tl.float32), 0)[None, :]
    shares = tl.sigmoid(tl.sum(weights.to(tl.float32) * (low * tl.sigmoid(low)), 1))
    mixed = tl.sum(tl.reshape(shares * normed.to(tl.float32), [BLOCK_S, BLOCK_N]), 0)
    columns = first + tl.arange(0, BLOCK_N)
    tl.store(mixed_ptr + token * HIDDEN + columns, mixed * (1 / STREAMS), columns < HIDDEN)
    tl.store(output_ptr + token * HIDDEN + columns, tl.zeros_like(mixed), columns < HIDDEN)
    if first == 0:
        gated = tl.arange(0, BLOCK_S)
        inside = (streams < STREAMS) & (gated[None, :] < STREAMS)
        gates = tl.sum(tl.load(partials_ptr + RANK + gated[None, :], inside, 0.0).to(tl.float32), 0)
        tl.store(gates_ptr + token * STREAMS + gated, 2 * tl.sigmoid(gates), gated < STREAMS)
