"""The kernel that advances all layers' Mamba2 states by the accepted tokens."""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.plan import place_of, slots_of_commit
from outrider_kernels.linear_attention.state import (
    PERIOD,
    below,
    fits_in_log,
    log_length,
    rescale_log,
)
from outrider_kernels.state_space.mamba2.state import (
    apply_log,
    load_stored,
    own_tile,
    scales_of,
)


@triton.jit(do_not_specialize=["counts_ptr", "table_stride", "rows_ptr", "queries"])
def commit(
    counts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    steps_ptr: tl.tensor,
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
    BLOCK_ROWS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """A program takes one tile of one sequence in one layer. A group's first writes its B and C."""
    N: tl.constexpr = L.state_size
    CHANNELS: tl.constexpr = L.conv_channels
    sequence, layer = tl.program_id(1), tl.program_id(2)
    if sequence >= tl.load(count_ptr):
        return
    row, kept = tl.load(rows_ptr + sequence), tl.load(counts_ptr + sequence).to(tl.int32)
    if kept == 0:
        return
    cache_ptr, slot_stride = place_of(places_ptr, layer, ALIGNMENT)
    position = tl.load(computed_ptr + row).to(tl.int32)
    slot, last_slot, left_behind = slots_of_commit(
        page_table_ptr + row * table_stride, position, kept, PAGE_TOKENS
    )
    slot_ptr, tile, ns = cache_ptr + slot * slot_stride, own_tile(L, BLOCK_P), tl.arange(0, BLOCK_N)
    head, group, cs, in_c = tile
    b_at, logged = L.channels + group * N + ns, log_length(position)
    writes_n = below(ns, N, tl.program_id(0) % (L.heads * L.head_tiles // L.groups) == 0)
    saved = (layer.to(tl.int64) * tl.num_programs(1) + sequence) * queries
    inputs_ptr += saved * CHANNELS
    mixed_ptr += saved * CHANNELS
    steps_ptr += (saved * L.heads + head) * 2

    # A checkpoint comes second, because it overwrites the state that both start from.
    for turn in range(1 + (left_behind > 0).to(tl.int32)):
        count = tl.where(turn == 0, kept, left_behind)
        to_ptr = cache_ptr + tl.where(turn == 0, last_slot, slot) * slot_stride
        if fits_in_log(position, count):
            new = tl.arange(0, PERIOD)[:, None]
            has_x, has_b = (new < count) & in_c[None, :], (new < count) & writes_n[None, :]
            xs = tl.load(mixed_ptr + new * CHANNELS + cs[None, :], has_x, 0.0)
            xs *= tl.load(steps_ptr + new * (2 * L.heads), new < count, 0.0)
            bs = tl.load(mixed_ptr + new * CHANNELS + b_at[None, :], has_b)
            rescale_log(scales_of(slot_ptr, L), steps_ptr + 1, 2 * L.heads, position, count)
            entry_ptrs = slot_ptr + L.entries + (logged + new) * L.entry_floats
            tl.store(entry_ptrs + cs[None, :], xs, has_x)
            tl.store(entry_ptrs + b_at[None, :], bs, has_b)
        else:
            for first in range(0, BLOCK_P, BLOCK_ROWS):
                ps = tl.program_id(0) % L.head_tiles * BLOCK_P + first + tl.arange(0, BLOCK_ROWS)
                own, exist = head * L.head_dim + ps, ps < L.head_dim
                matrix = load_stored(slot_ptr, (head, group, own, exist), ns, position, L)
                matrix = apply_log(matrix, slot_ptr, (head, group, own, exist), ns, logged, L)
                for token in range(count):
                    step_ptr = steps_ptr + token * (2 * L.heads)
                    x = tl.load(mixed_ptr + token * CHANNELS + own, exist, 0.0) * tl.load(step_ptr)
                    b = tl.load(mixed_ptr + token * CHANNELS + b_at, ns < N, 0.0)
                    matrix = matrix * tl.exp(tl.load(step_ptr + 1)) + x[:, None] * b[None, :]
                tl.debug_barrier()  # several threads may read a value that one of them overwrites
                cell_ptrs = to_ptr + L.matrices + (own[:, None] * N + ns[None, :])
                tl.store(cell_ptrs, matrix, exist[:, None] & (ns < N)[None, :])
            indices = tl.arange(0, PERIOD)
            tl.store(scales_of(to_ptr, L) + indices, (indices == PERIOD - 1).to(tl.float32))

        ring = (slot_ptr, to_ptr, inputs_ptr, position, count)
        _advance_ring(ring, cs, in_c, CHANNELS)
        _advance_ring(ring, b_at, writes_n, CHANNELS)
        _advance_ring(ring, b_at + L.groups * N, writes_n, CHANNELS)


@triton.jit
def _advance_ring(ring: tl.tuple, cs: tl.tensor, inside: tl.tensor, CHANNELS: tl.constexpr) -> None:
    """Writes the convolution's last inputs, for channels that only this program uses."""
    from_ptr, to_ptr, inputs_ptr, position, count = ring
    rows, own, exists = tl.arange(0, 4)[:, None], cs[None, :], inside[None, :]
    tokens = count - 1 - ((position + count - 1 - rows) & 3)
    is_past = (tokens < 0) & (position + tokens >= 0) & exists
    inputs = tl.load(from_ptr + (rows * CHANNELS + own), is_past, 0.0)
    inputs += tl.load(inputs_ptr + (tokens * CHANNELS + own), (tokens >= 0) & exists, 0.0)
    tl.debug_barrier()  # several threads may read a value that one of them will overwrite
    tl.store(to_ptr + (rows * CHANNELS + own), inputs, (rows >= 0) & exists)
