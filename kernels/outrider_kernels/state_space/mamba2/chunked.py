"""Mamba2's scan for prefill (SSD): chunks of 64 tokens, on the tensor cores.

With S the matrix before a chunk, g the log decays summed from its start, and L[i, j] = dt[j] *
exp(g[i] - g[j]) for j <= i, the token-by-token updates of a chunk come to:

    outputs = exp(g) * (C @ S.T) + (L * (C @ B.T) + skip * I) @ X
    S = exp(g[-1]) * S + (L[-1] * X).T @ B

A program takes a tile through all of a sequence's chunks, so no state between them goes to memory.
"""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.chunked.recurrence import summed_decays
from outrider_kernels.linear_attention.plan import (
    CHUNK,
    VARYING,
    chunk_of_program,
    run_of_slot,
    slot_after,
    tokens_of,
)
from outrider_kernels.linear_attention.state import log_length
from outrider_kernels.state_space.mamba2.state import apply_log, load_stored, own_tile, store_matrix
from outrider_kernels.state_space.sequential import time_step


@triton.jit(do_not_specialize=["starts_ptr", "dt_ptr"])
def find_decays(
    chunks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    decays_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Writes g, to base 2, and dt for some heads of one chunk."""
    _, offset, start, count = chunk_of_program(chunks_ptr, starts_ptr)
    if offset >= count:
        return
    heads = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    tokens = offset + tl.arange(0, CHUNK)[:, None]
    inside = (tokens < count) & (heads < HEADS)
    dt = tl.load(dt_ptr + (start + tokens) * STRIDE + heads, inside, 0.0)
    dt = time_step(dt, tl.load(dt_bias_ptr + heads, heads < HEADS, 0.0), dt_min, dt_max)
    g = summed_decays(tl.load(rates_ptr + heads, heads < HEADS, 0.0), dt)
    to_ptrs = decays_ptr + ((start + tokens) * HEADS + heads) * 2
    tl.store(to_ptrs, g, inside)
    tl.store(to_ptrs + 1, dt, inside)


@triton.jit(do_not_specialize=VARYING)
def scan_chunks(
    mixed_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    skip_ptr: tl.tensor,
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
    L: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The outputs are found transposed, so that the matrix is a left operand, in registers."""
    N: tl.constexpr = L.state_size
    sequence = tl.program_id(1)
    start, count = tokens_of(starts_ptr, sequence)
    if count == 0:
        return
    row = tl.load(rows_ptr + sequence)
    slots_ptr, computed = page_table_ptr + row * table_stride, tl.load(computed_ptr + row)
    computed = computed.to(tl.int32)
    tile, ns, steps = own_tile(L, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, CHUNK)
    head, group, cs, in_c = tile
    slot_ptr = cache_ptr + slot_after(slots_ptr, computed, PAGE_TOKENS) * slot_stride
    matrix = load_stored(slot_ptr, tile, ns, computed, L)
    matrix = apply_log(matrix, slot_ptr, tile, ns, log_length(computed), L)
    skip = tl.load(skip_ptr + head)
    decays_ptr += (start * L.heads + head) * 2
    j, i, in_n = steps[:, None], steps[None, :], (ns < N)[None, :]

    first = tl.zeros_like(count)
    while first < count:  # over the runs of tokens that share a slot
        slot, end = run_of_slot(slots_ptr, computed + first, computed + count, PAGE_TOKENS)
        end -= computed
        g_before = tl.load(decays_ptr + (first - 1) * (2 * L.heads), first % CHUNK > 0, 0.0)
        for chunk in tl.range(first // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
            tokens, at = steps + chunk * CHUNK, start + chunk * CHUNK
            inside = (first <= tokens) & (tokens < end)
            g = tl.load(decays_ptr + tokens * (2 * L.heads), inside, 0.0)
            dt = tl.load(decays_ptr + tokens * (2 * L.heads) + 1, inside, 0.0)
            last = tl.minimum(chunk * CHUNK + CHUNK, end) - 1
            g_last = tl.load(decays_ptr + last * (2 * L.heads))
            rows, from_ptr = inside[:, None], mixed_ptr + at * L.conv_channels
            b_ptrs = from_ptr + (L.channels + group * N) + (j * L.conv_channels + ns[None, :])
            b = tl.load(b_ptrs, rows & in_n, 0.0)
            c = tl.load(b_ptrs + L.groups * N, rows & in_n, 0.0)
            x = tl.load(from_ptr + (j * L.conv_channels + cs[None, :]), rows & in_c[None, :], 0.0)

            y = tl.dot(matrix.to(x.dtype), tl.trans(c))
            y *= tl.exp2(tl.minimum(g - g_before, 0.0))[None, :]
            # Not the last product: Triton 3.6 would leave it in flight, and reuse its registers.
            kept = (tl.trans(x) * (tl.exp2(g_last - g) * dt)[None, :]).to(x.dtype)
            matrix = tl.dot(kept, b, matrix * tl.exp2(g_last - g_before))
            between = tl.exp2(tl.minimum(g[None, :] - g[:, None], 0.0)) * dt[:, None]
            mixer = tl.dot(b, tl.trans(c)) * tl.where(j <= i, between, 0.0)
            y = tl.dot(tl.trans(x), (mixer + tl.where(i == j, skip, 0.0)).to(x.dtype), y)
            out_ptrs = out_ptr + at * L.channels + (j * L.channels + cs[None, :])
            tl.store(out_ptrs, tl.trans(y.to(x.dtype)), rows & in_c[None, :])
            g_before = 0.0
        store_matrix(matrix, cache_ptr + slot.to(tl.int64) * slot_stride, tile, ns, L)
        first = end
