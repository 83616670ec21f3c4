"""State-space layers in Triton, token by token."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.linear_attention.fused import activated, softplus
from outrider_kernels.linear_attention.plan import (
    CHUNK_TOKENS,
    VARYING,
    ChunkPlan,
    run_of_slot,
    slot_after,
    tokens_of,
)
from outrider_kernels.linear_attention.state import below
from outrider_kernels.state_space.base import StateSpace
from outrider_kernels.state_space.elementwise import convolve, gated_norm
from outrider_kernels.state_space.spec import (
    ConvWeights,
    GatedNorm,
    Mamba2Weights,
    ScanWeights,
    StateSpaceSpec,
)
from outrider_kernels.transfer import StaticBuffer

_CONV_CHANNELS, _CONV_TOKENS, _SCAN_FLOATS = 512, 8, 1024  # of a program
_LOADED_TOKENS = tl.constexpr(4)  # at once, since the scan mostly waits for its loads


class SequentialStateSpace(StateSpace):
    """A program scans some channels of a sequence, with their states in registers.

    So neither the batch nor chunked prefill changes a bit.
    """

    def __init__(
        self,
        spec: StateSpaceSpec,
        page_tokens: int,
        device: torch.device,
        graph_size: int | None,
        *,
        decode: bool = False,
        pdl: bool = False,
    ) -> None:
        super().__init__(spec)
        self._page_tokens = page_tokens
        self._graph_rows = graph_size if decode else None
        self._chunk_plan = None if decode else ChunkPlan(device, graph_size)
        self._count = StaticBuffer(1, torch.int32, device)
        self._pdl = pdl
        self._queries = 1  # of each sequence, unless it prefills

    def plan(self, sequences: SequenceBatch) -> None:
        super().plan(sequences)
        self._count.write(np.array([len(sequences.kv_counts)], np.int32))
        self._rows = self._graph_rows or len(sequences.kv_counts)
        self._chunks = self._chunk_plan.chunks(sequences) if self._chunk_plan else None

    def mamba2(self, projected: Tensor, weights: Mamba2Weights, cache: Tensor, out: Tensor) -> None:
        super().mamba2(aligned(projected), weights, cache, out)

    def convolve(
        self,
        x: Tensor,
        conv: ConvWeights,
        cache: Tensor,
        out: Tensor,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        channels, chunks = self._spec.conv_channels, self._chunks
        blocks = triton.cdiv(channels, _CONV_CHANNELS)
        if chunks is None:
            grid, tokens = (blocks, self._rows), 1
        else:
            grid, tokens = (blocks * CHUNK_TOKENS // _CONV_TOKENS, len(chunks)), _CONV_TOKENS
        convolve[grid](
            *(chunks, x, *(gates or (None, None)), *conv, out, *self._slots(cache)),
            *(x.stride(0), channels, _CONV_CHANNELS, tokens),
            **launch_options(self._pdl),
        )

    def scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        gates: Tensor | None,
        weights: ScanWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        spec, block_n = self._spec, triton.next_power_of_2(self._spec.state_size)
        block_c = max(_SCAN_FLOATS // block_n, 1)
        strides = [0 if one is None else one.stride(0) for one in (x, dt, b, c, gates)]
        _scan[(triton.cdiv(spec.channels // spec.groups, block_c), self._rows, spec.groups)](
            *(x, dt, b, c, gates, *strides, *weights, out, *self._slots(cache), *spec),
            *(spec.is_mamba2, block_c, block_n),
            num_warps=2,
            enable_fp_fusion=False,  # or the unrolled tokens might round differently
            **launch_options(self._pdl),
        )

    def _normalize(self, y: Tensor, gates: Tensor, norm: GatedNorm | None) -> None:
        channels = self._spec.channels
        weight, group, eps = norm or (None, channels, 0.0)
        block = triton.next_power_of_2(group)
        tokens = self._rows * self._queries if self._chunks is None else len(y)
        gated_norm[(tokens * channels // group,)](
            *(y, gates, weight, eps, self._sequences.query_starts, self._count.tensor),
            *(gates.stride(0), channels, group, block),
            num_warps=min(max(block // 256, 1), 16),
            **launch_options(self._pdl),
        )

    def _slots(self, cache: Tensor) -> tuple[Tensor | int, ...]:
        """The arguments by which a kernel finds its tokens and states."""
        batch = self._sequences
        return (
            *(cache, cache.stride(0), batch.page_table, batch.page_table.stride(0)),
            *(batch.computed_tokens, batch.rows, batch.query_starts, self._count.tensor),
            self._page_tokens,
        )


def aligned(rows: Tensor) -> Tensor:
    """Triton compiles for a pointer's alignment, so that must not depend on the first row."""
    return rows.clone() if rows.stride(0) * rows.itemsize % 16 else rows


@triton.jit(
    do_not_specialize=[*VARYING, "x_ptr", "dt_ptr", "b_ptr", "c_ptr", "gates_ptr", "out_ptr"]
)
def _scan(
    x_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    gates_ptr: tl.tensor | None,
    x_stride: tl.tensor,
    dt_stride: tl.tensor,
    b_stride: tl.tensor,
    c_stride: tl.tensor,
    gates_stride: tl.tensor,
    rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slot_stride: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    count_ptr: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    P: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    CONV_CHANNELS: tl.constexpr,
    RATE_PER_HEAD: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * P // GROUPS
    pdl_wait(PDL)
    sequence, group = tl.program_id(1), tl.program_id(2)
    if sequence >= tl.load(count_ptr):
        return
    start, count = tokens_of(starts_ptr, sequence)
    if count == 0:
        return
    row = tl.load(rows_ptr + sequence)
    slots_ptr, computed = page_table_ptr + row * table_stride, tl.load(computed_ptr + row)
    computed = computed.to(tl.int32)
    own, ns = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_N)
    cs, in_c = group * WIDTH + own, own < WIDTH
    cells, inside = cs[:, None] * N + ns[None, :], in_c[:, None] & (ns < N)[None, :]
    if RATE_PER_HEAD:
        rates = tl.load(rates_ptr + cs // P, in_c, 0.0)[:, None]
    else:
        rates = tl.load(rates_ptr + cells, inside, 0.0)
    bias, skip = tl.load(dt_bias_ptr + cs // P, in_c, 0.0), tl.load(skip_ptr + cs // P, in_c, 0.0)
    cache_ptr += 4 * CONV_CHANNELS
    state_ptr = cache_ptr + slot_after(slots_ptr, computed, PAGE_TOKENS) * slot_stride
    state = tl.load(state_ptr + cells, inside & below(ns, N, computed > 0)[None, :], 0.0)

    first = computed
    while first < computed + count:
        slot, end = run_of_slot(slots_ptr, first, computed + count, PAGE_TOKENS)
        for position in range(first, end, _LOADED_TOKENS):
            loaded = ()  # type: tuple[tuple[tl.tensor, ...], ...]
            for step in tl.static_range(_LOADED_TOKENS):
                token = start + (tl.minimum(position + step, end - 1) - computed)
                x = tl.load(x_ptr + token * x_stride + cs, in_c, 0.0)
                dt = tl.load(dt_ptr + token * dt_stride + cs // P, in_c, 0.0)
                b = tl.load(b_ptr + token * b_stride + group * N + ns, ns < N, 0.0)
                c = tl.load(c_ptr + token * c_stride + group * N + ns, ns < N, 0.0)
                gates = x
                if gates_ptr is not None:
                    gates = tl.load(gates_ptr + token * gates_stride + cs, in_c, 0.0)
                loaded += ((token, x, dt, b, c, gates),)
            for step in tl.static_range(_LOADED_TOKENS):
                if position + step < end:
                    at, xs, dts, bs, c_s, zs = loaded[step]
                    size = time_step(dts, bias, dt_min, dt_max)
                    state *= tl.exp(-rates * size[:, None])
                    state += (size * xs)[:, None] * bs[None, :]
                    y = tl.sum(state * c_s[None, :], 1) + skip * xs
                    if gates_ptr is not None:
                        y *= activated(zs.to(tl.float32), "silu")
                    tl.store(out_ptr + at * (HEADS * P) + cs, y, in_c)
        tl.store(cache_ptr + slot.to(tl.int64) * slot_stride + cells, state, inside)
        first = end


@triton.jit
def time_step(dt: tl.tensor, bias: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(dt.to(tl.float32) + bias), least), most)
