"""Hyper-connections in Triton: three kernels a block, or two for a few rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.split_k import is_last_split, reduce_splits, split_k_args
from outrider_kernels.gemm.tilings import Tiling
from outrider_kernels.hyper_connections.few_rows import injected, mix_few_rows
from outrider_kernels.hyper_connections.reference import MixWeights, Streams

MAX_FEW_ROWS = 4
# Those of the down and the up projection, by the most rows that they serve.
TILINGS = {
    128: (Tiling(32, 128, 4, 4, split_k=8), Tiling(64, 64, 4, 4)),
    1024: (Tiling(64, 64, 4, 4, split_k=4), Tiling(64, 64, 4, 4)),
    2**31: (Tiling(128, 64, 8, 4, block_m=128), Tiling(128, 64, 4, 3)),
}
_FOR_ANY_CARD = (Tiling(64, 32, 4, 3, split_k=4), Tiling(64, 32, 4, 3))
_INVARIANT_ROWS = 1024  # whose tilings serve all batches, since the K splits decide the rounding


class FusedHyperConnections:
    """Adds the last output and norms, projects down, then projects up and mixes."""

    def __init__(self, fast_paths: FastPaths, *, invariant: bool = False) -> None:
        self._invariant = invariant
        self._has_few_rows = FastPath.FEW_ROWS in fast_paths and not invariant
        self._has_large_tiles = FastPath.SMALL_BATCHES in fast_paths
        self._launch = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)

    def inject(self, streams: Streams) -> Tensor:
        return streams.values if streams.output is None else self._inject(streams, None, None)

    def mix(self, streams: Streams, weights: MixWeights) -> tuple[Tensor, Streams]:
        tokens, count, hidden = streams.values.shape
        if self._has_few_rows and tokens <= MAX_FEW_ROWS:
            return mix_few_rows(streams, weights, self._launch)
        normed, rank = torch.empty_like(streams.values), weights.up.shape[1]
        values = self._inject(streams, weights, normed)
        low, gates = values.new_empty(tokens, rank), weights.norm.new_empty(tokens, count)
        down, up = self._tilings(tokens, values.itemsize)
        sizes = {"STREAMS": count, "HIDDEN": hidden, "RANK": rank}

        tiles = triton.cdiv(tokens, down.block_m) * triton.cdiv(rank + count, down.block_n)
        split = split_k_args(tiles, down.split_k, down.block_m * down.block_n, values.device)
        _project_down[(tiles * down.split_k,)](
            normed, weights.down, low, gates, tokens, **split, **sizes, **self._options(down)
        )
        mixed, output = values.new_empty(tokens, hidden), values.new_empty(tokens, hidden)
        columns = max(up.block_n // triton.next_power_of_2(count), 1)
        _project_up_and_mix[(triton.cdiv(tokens, up.block_m) * triton.cdiv(hidden, columns),)](
            *(low, weights.up, normed, mixed, output, tokens, columns),
            **sizes,
            **self._options(up._replace(block_n=columns * triton.next_power_of_2(count))),
        )
        return mixed, Streams(values, output, gates)

    def _inject(
        self, streams: Streams, weights: MixWeights | None, normed: Tensor | None
    ) -> Tensor:
        tokens, count, hidden = streams.values.shape
        norm, eps = (weights.norm, weights.eps) if weights else (None, 0.0)
        block = triton.next_power_of_2(hidden)
        options = {"num_warps": min(max(block // 512, 1), 16), **self._launch}
        _inject_and_norm[(tokens * count,)](
            *streams, norm, eps, normed, count, hidden, block, **options
        )
        return streams.values

    def _tilings(self, tokens: int, itemsize: int) -> tuple[Tiling, Tiling]:
        if not self._has_large_tiles or itemsize > 2:
            return _FOR_ANY_CARD
        rows = _INVARIANT_ROWS if self._invariant else tokens
        return next(tilings for most, tilings in TILINGS.items() if rows <= most)

    def _options(self, tiling: Tiling) -> dict[str, Any]:
        blocks = {"BLOCK_M": tiling.block_m, "BLOCK_N": tiling.block_n, "BLOCK_K": tiling.block_k}
        return {**blocks, "num_warps": tiling.warps, "num_stages": tiling.stages, **self._launch}


@triton.jit
def _inject_and_norm(
    values_ptr: tl.tensor,
    output_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    normed_ptr: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program updates one stream of one token, in place."""
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    if norm_ptr is not None:
        weight = tl.load(norm_ptr + index % STREAMS * HIDDEN + columns, inside, 0.0)
    pdl_wait(PDL)
    x = injected(values_ptr, output_ptr, gates_ptr, index, columns, STREAMS, HIDDEN)
    if output_ptr is not None:
        tl.store(values_ptr + index * HIDDEN + columns, x, inside)
    if norm_ptr is not None:
        y = x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * weight
        tl.store(normed_ptr + index * HIDDEN + columns, y, inside)


@triton.jit(do_not_specialize=["token_count"])
def _project_down(
    normed_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    low_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    token_count: tl.tensor,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    K: tl.constexpr = STREAMS * HIDDEN
    SPAN: tl.constexpr = (K + SPLIT_K * BLOCK_K - 1) // (SPLIT_K * BLOCK_K) * BLOCK_K
    BLOCKS: tl.constexpr = (RANK + STREAMS + BLOCK_N - 1) // BLOCK_N
    tile, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    tokens = (tile // BLOCKS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    outputs = tile % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    is_token, is_output = tokens < token_count, outputs[:, None] < RANK + STREAMS
    pdl_wait(PDL)

    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        columns = split * SPAN + start + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(normed_ptr + tokens * K + columns, is_token & (columns < K), 0.0)
        at = outputs[:, None] * K + columns
        weights = tl.load(weight_ptr + at, is_output & (columns < K), 0.0)
        y = tl.dot(x, tl.trans(weights), y, input_precision="ieee")
    if SPLIT_K > 1:
        if not is_last_split(y, tile, split, partials_ptr, arrivals_ptr, SPLIT_K):
            return
        y = reduce_splits(y, tile, partials_ptr, arrivals_ptr, SPLIT_K)
    y *= 1 / STREAMS
    sigmoid, n = tl.sigmoid(y), outputs[None, :]
    tl.store(low_ptr + tokens * RANK + n, y * sigmoid, is_token & (n < RANK))
    is_gate = is_token & (n >= RANK) & (n < RANK + STREAMS)
    tl.store(gates_ptr + tokens * STREAMS + n - RANK, 2 * sigmoid, is_gate)


@triton.jit(do_not_specialize=["token_count"])
def _project_up_and_mix(
    low_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    output_ptr: tl.tensor,
    token_count: tl.tensor,
    COLUMNS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile has the same `COLUMNS` of every stream."""
    BLOCKS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    first = tl.program_id(0) % BLOCKS * COLUMNS
    tokens = (tl.program_id(0) // BLOCKS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    stream, column = tl.arange(0, BLOCK_N) // COLUMNS, first + tl.arange(0, BLOCK_N) % COLUMNS
    outputs, is_output = stream * HIDDEN + column, (stream < STREAMS) & (column < HIDDEN)
    is_token = tokens < token_count
    pdl_wait(PDL)

    at = tokens * (STREAMS * HIDDEN) + outputs[None, :]
    normed = tl.load(normed_ptr + at, is_token & is_output[None, :], 0.0)
    y = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, RANK, BLOCK_K):
        ranks = start + tl.arange(0, BLOCK_K)[None, :]
        low = tl.load(low_ptr + tokens * RANK + ranks, is_token & (ranks < RANK), 0.0)
        inside = is_output[:, None] & (ranks < RANK)
        weights = tl.load(weight_ptr + outputs[:, None] * RANK + ranks, inside, 0.0)
        y = tl.dot(low, tl.trans(weights), y, input_precision="ieee")
    shares = tl.sigmoid(y) * normed.to(tl.float32)
    mixed = tl.sum(tl.reshape(shares, [BLOCK_M, BLOCK_N // COLUMNS, COLUMNS]), 1) * (1 / STREAMS)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    is_stored = is_token & (columns < HIDDEN)
    tl.store(mixed_ptr + tokens * HIDDEN + columns, mixed, is_stored)
    tl.store(output_ptr + tokens * HIDDEN + columns, tl.zeros_like(mixed), is_stored)
