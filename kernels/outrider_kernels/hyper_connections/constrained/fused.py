"""Manifold-constrained hyper-connections in Triton: one kernel before a block, and one after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.hyper_connections.constrained.reference import (
    ConstrainedWeights,
    StreamShares,
)

_TILE_CHANNELS = 1024


class FusedConstrainedConnections:
    """No token's result depends on another's."""

    def collapse(
        self, streams: Tensor, projected: Tensor, weights: ConstrainedWeights
    ) -> tuple[Tensor, StreamShares]:
        tokens, count, hidden = streams.shape
        out = streams.new_empty(tokens, hidden)
        shares = StreamShares(
            streams.new_empty(tokens, count, dtype=torch.float32),
            streams.new_empty(tokens, count, count, dtype=torch.float32),
        )
        _collapse[(tokens,)](
            streams, projected, out, *shares, *weights, projected.stride(0), **_sizes(streams)
        )
        return out, shares

    def expand(self, streams: Tensor, output: Tensor, shares: StreamShares) -> Tensor:
        out, sizes = torch.empty_like(streams), _sizes(streams)
        tiles = triton.cdiv(sizes["HIDDEN"], sizes["BLOCK"])
        _expand[len(streams), tiles](streams, output, out, *shares, **sizes)
        return out


def _sizes(streams: Tensor) -> dict[str, int]:
    _, count, hidden = streams.shape
    return {
        "COUNT": count,
        "HIDDEN": hidden,
        "BLOCK_COUNT": triton.next_power_of_2(count),
        "BLOCK": min(triton.next_power_of_2(hidden), _TILE_CHANNELS),
    }


@triton.jit
def _collapse(
    streams_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    out_ptr: tl.tensor,
    of_output_ptr: tl.tensor,
    of_streams_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    NORM_EPS: tl.constexpr,
    EPS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    PROJECTED_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one token."""
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    old, new = tl.arange(0, BLOCK_COUNT)[:, None], tl.arange(0, BLOCK_COUNT)[None, :]
    streams_ptr += token * (COUNT * HIDDEN)
    squares = tl.zeros([BLOCK_COUNT, BLOCK], tl.float32)
    for start in range(0, HIDDEN, BLOCK):
        inside = (old < COUNT) & (start + lanes < HIDDEN)
        x = tl.load(streams_ptr + old * HIDDEN + start + lanes, inside, 0.0).to(tl.float32)
        squares += x * x
    norm = tl.rsqrt(tl.sum(tl.sum(squares, 1), 0) / (COUNT * HIDDEN) + NORM_EPS)

    projected_ptr += token * PROJECTED_STRIDE
    inward = _logits(projected_ptr, scales_ptr, biases_ptr, norm, old, old < COUNT, COUNT)
    inward = tl.sigmoid(inward) + EPS
    for start in range(0, HIDDEN, BLOCK):
        inside = (old < COUNT) & (start + lanes < HIDDEN)
        x = tl.load(streams_ptr + old * HIDDEN + start + lanes, inside, 0.0).to(tl.float32)
        collapsed = tl.sum(inward * x, 0)[None, :]
        tl.store(out_ptr + token * HIDDEN + start + lanes, collapsed, start + lanes < HIDDEN)
    outward = _logits(projected_ptr, scales_ptr, biases_ptr, norm, COUNT + new, new < COUNT, COUNT)
    tl.store(of_output_ptr + token * COUNT + new, 2 * tl.sigmoid(outward), new < COUNT)

    pairs, is_pair = old * COUNT + new, (old < COUNT) & (new < COUNT)
    mix = _logits(projected_ptr, scales_ptr, biases_ptr, norm, 2 * COUNT + pairs, is_pair, COUNT)
    mix = tl.where(new < COUNT, mix, float("-inf"))
    mix = tl.exp(mix - tl.max(mix, 1)[:, None])
    mix = tl.where(is_pair, mix / tl.sum(mix, 1)[:, None] + EPS, 0.0)
    mix = tl.where(is_pair, mix / (tl.sum(mix, 0)[None, :] + EPS), 0.0)
    for _ in range(ITERATIONS - 1):
        mix = tl.where(is_pair, mix / (tl.sum(mix, 1)[:, None] + EPS), 0.0)
        mix = tl.where(is_pair, mix / (tl.sum(mix, 0)[None, :] + EPS), 0.0)
    tl.store(of_streams_ptr + token * (COUNT * COUNT) + pairs, mix, is_pair)


@triton.jit
def _logits(
    projected_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    norm: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    projected = tl.load(projected_ptr + at, inside, 0.0).to(tl.float32)
    projected += tl.load(projected_ptr + (2 + COUNT) * COUNT + at, inside, 0.0).to(tl.float32)
    scales = tl.load(scales_ptr + at, inside, 0.0)
    return projected * norm * scales + tl.load(biases_ptr + at, inside, 0.0)


@triton.jit
def _expand(
    streams_ptr: tl.tensor,
    output_ptr: tl.tensor,
    out_ptr: tl.tensor,
    of_output_ptr: tl.tensor,
    of_streams_ptr: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes some channels of one token."""
    token, new = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_COUNT)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    output = tl.load(output_ptr + token * HIDDEN + channels, channels < HIDDEN, 0.0)
    mixed = tl.load(of_output_ptr + token * COUNT + new, new < COUNT, 0.0) * output.to(tl.float32)
    for old in tl.static_range(COUNT):
        stream = token * COUNT + old
        x = tl.load(streams_ptr + stream * HIDDEN + channels, channels < HIDDEN, 0.0)
        mixed += tl.load(of_streams_ptr + stream * COUNT + new, new < COUNT, 0.0) * x.to(tl.float32)
    inside = (new < COUNT) & (channels < HIDDEN)
    tl.store(out_ptr + (token * COUNT + new) * HIDDEN + channels, mixed, inside)
