"""Verifies drafts with Mamba2 in Triton, in the way of `linear_attention/verify/`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.linear_attention.fused import activated
from outrider_kernels.linear_attention.plan import VARYING, note_place, slot_after
from outrider_kernels.linear_attention.state import below, log_length
from outrider_kernels.linear_attention.workspace import LayerTable, VerifyShape, VerifyWorkspace
from outrider_kernels.state_space.mamba2.commit import commit
from outrider_kernels.state_space.mamba2.state import (
    Layout,
    apply_log,
    load_stored,
    own_tile,
    tile_shape,
)
from outrider_kernels.state_space.sequential import SequentialStateSpace, aligned, time_step
from outrider_kernels.state_space.spec import Mamba2Weights, StateSpaceSpec

_CONV_CHANNELS = 512  # of a program
_WARP_FLOATS = 2048
_COMMIT_CHANNELS = 16  # of a tile at a time, so that many programs fit an SM


class VerifyMamba2(SequentialStateSpace):
    """For the states of `FastMamba2`. Of a `StateSpace`'s methods, only `mamba2` verifies."""

    def __init__(
        self,
        spec: StateSpaceSpec,
        shape: VerifyShape,
        workspace: VerifyWorkspace,
        *,
        pdl: bool = False,
    ) -> None:
        assert shape.queries <= shape.page_tokens, "a commit writes at most two slots"
        made_for = (spec, shape.page_tokens, workspace.device, shape.graph_rows)
        super().__init__(*made_for, decode=True, pdl=pdl)
        self._queries, self._workspace = shape.queries, workspace
        self._layers = LayerTable(workspace)
        block_p, block_n = tile_shape(spec)
        self._tiling = (Layout.of(spec), block_p, block_n)
        self._warps = max(block_p * block_n // _WARP_FLOATS, 1)
        self._resize(shape.graph_rows or 0)

    def _resize(self, size: int) -> None:
        spec, workspace = self._spec, self._workspace
        self._size, tokens = size, workspace.layers * size * self._queries
        # For each token: the convolution's inputs and outputs, and each head's time step and decay.
        self._saved = workspace.take(
            (tokens * spec.conv_channels, workspace.dtype),
            (tokens * spec.conv_channels, torch.float32),
            (tokens * spec.heads * 2, torch.float32),
        )

    def plan(self, sequences: SequenceBatch) -> None:
        super().plan(sequences)
        if self._rows != self._size:
            self._resize(self._rows)

    def mamba2(self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor) -> None:
        spec, projected, layer = self._spec, aligned(projected), self._layers.index_of(cache)
        inputs, mixed, steps = self._saved
        shared = (projected, projected.stride(0), layer, cache, cache.stride(0), *self._located())
        _convolve[(triton.cdiv(spec.conv_channels, _CONV_CHANNELS), self._size, self._queries)](
            *(*weights.conv, inputs, mixed, *shared, self._tiling[0], _CONV_CHANNELS),
            **launch_options(self._pdl),
        )
        _scan[(spec.tiles, self._size)](
            *(*weights.scan, mixed, steps, out, self._layers.places, *shared, *self._tiling),
            num_warps=self._warps,
            **launch_options(self._pdl),
        )
        self._normalize(out, projected, weights.norm)

    def commit(self, counts: Tensor) -> None:
        commit[(self._spec.tiles, self._size, len(self._layers))](
            *(counts, self._layers.places, *self._saved, *self._located(), *self._tiling),
            BLOCK_ROWS=_COMMIT_CHANNELS,
            ALIGNMENT=self._layers.alignment,
        )

    def _located(self) -> tuple[Tensor | int, ...]:
        batch = self._sequences
        return (
            *(batch.page_table, batch.page_table.stride(0), batch.computed_tokens, batch.rows),
            *(self._count.tensor, self._queries, self._page_tokens),
        )


_VARYING = [*VARYING[:2], "layer", "queries"]


@triton.jit(do_not_specialize=_VARYING)
def _convolve(
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    layer: tl.tensor,
    cache_ptr: tl.tensor,
    slot_stride: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count_ptr: tl.tensor,
    queries: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
    L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some channels of one token."""
    CHANNELS: tl.constexpr = L.conv_channels
    sequence, token = tl.program_id(1), tl.program_id(2)
    if sequence >= tl.load(count_ptr):
        pdl_wait(PDL)
        return
    row = tl.load(rows_ptr + sequence)
    position = tl.load(computed_ptr + row).to(tl.int32)
    slot = slot_after(page_table_ptr + row * table_stride, position, PAGE_TOKENS)
    cs = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    y = tl.load(bias_ptr + cs, cs < CHANNELS, 0.0)
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(4):
        at = position + token - 3 + tap
        is_past = below(cs, CHANNELS, (at >= 0) & (at < position))
        past = tl.load(cache_ptr + slot * slot_stride + (at & 3) * CHANNELS + cs, is_past, 0.0)
        taps += (tl.load(taps_ptr + tap * CHANNELS + cs, cs < CHANNELS, 0.0),)
        y += past * taps[tap]

    pdl_wait(PDL)
    x_ptrs = projected_ptr + (sequence * queries + token) * STRIDE + L.channels + cs
    for tap in tl.static_range(3):
        is_new = below(cs, CHANNELS, token + tap >= 3)
        y += tl.load(x_ptrs + (tap - 3) * STRIDE, is_new, 0.0).to(tl.float32) * taps[tap]
    x = tl.load(x_ptrs, cs < CHANNELS, 0.0)
    y = activated(y + x.to(tl.float32) * taps[3], "silu")
    saved = (layer.to(tl.int64) * tl.num_programs(1) + sequence) * queries + token
    tl.store(inputs_ptr + saved * CHANNELS + cs, x, cs < CHANNELS)
    tl.store(mixed_ptr + saved * CHANNELS + cs, y, cs < CHANNELS)


@triton.jit(do_not_specialize=_VARYING)
def _scan(
    rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    mixed_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    out_ptr: tl.tensor,
    places_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    layer: tl.tensor,
    cache_ptr: tl.tensor,
    slot_stride: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count_ptr: tl.tensor,
    queries: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
    L: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one tile of one sequence, with its matrix in registers."""
    N: tl.constexpr = L.state_size
    sequence = tl.program_id(1)
    if sequence >= tl.load(count_ptr):
        pdl_wait(PDL)
        return
    row = tl.load(rows_ptr + sequence)
    position = tl.load(computed_ptr + row).to(tl.int32)
    slot = slot_after(page_table_ptr + row * table_stride, position, PAGE_TOKENS)
    slot_ptr, tile, ns = cache_ptr + slot * slot_stride, own_tile(L, BLOCK_P), tl.arange(0, BLOCK_N)
    head, group, cs, in_c = tile
    matrix = load_stored(slot_ptr, tile, ns, position, L)
    matrix = apply_log(matrix, slot_ptr, tile, ns, log_length(position), L)
    rate, dt_bias = tl.load(rates_ptr + head), tl.load(dt_bias_ptr + head)
    skip, b_at = tl.load(skip_ptr + head), L.channels + group * N + ns

    pdl_wait(PDL)
    note_place(places_ptr, layer, cache_ptr, slot_stride)
    first_saved = (layer.to(tl.int64) * tl.num_programs(1) + sequence) * queries
    is_heads_first = tl.program_id(0) % L.head_tiles == 0
    for token in range(queries):
        at, saved = sequence * queries + token, first_saved + token
        own_ptr = mixed_ptr + saved * L.conv_channels
        x, b = tl.load(own_ptr + cs, in_c, 0.0), tl.load(own_ptr + b_at, ns < N, 0.0)
        c = tl.load(own_ptr + L.groups * N + b_at, ns < N, 0.0)
        dt = tl.load(projected_ptr + at * STRIDE + L.channels + L.conv_channels + head)
        dt = time_step(dt, dt_bias, dt_min, dt_max)
        matrix = matrix * tl.exp(-rate * dt) + (x * dt)[:, None] * b[None, :]
        tl.store(out_ptr + at * L.channels + cs, tl.sum(matrix * c[None, :], 1) + skip * x, in_c)
        tl.store(steps_ptr + (saved * L.heads + head) * 2, dt, is_heads_first)
        tl.store(steps_ptr + (saved * L.heads + head) * 2 + 1, -rate * dt, is_heads_first)
