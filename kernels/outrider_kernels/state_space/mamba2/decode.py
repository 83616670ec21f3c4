"""One token of Mamba2's convolution and scan for each sequence, in one Triton kernel."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider_kernels.linear_attention.fused import activated
from outrider_kernels.linear_attention.plan import VARYING, slot_after
from outrider_kernels.linear_attention.state import PERIOD, below, log_length, prefetch
from outrider_kernels.state_space.mamba2.state import (
    apply_log,
    load_stored,
    own_tile,
    scales_of,
    store_matrix,
)
from outrider_kernels.state_space.sequential import time_step


@triton.jit(do_not_specialize=VARYING)
def decode(
    projected_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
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
    STRIDE: tl.constexpr,
    L: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program reads its tile's matrix once, and mostly writes only to the log."""
    N: tl.constexpr = L.state_size
    # The state was written in an earlier pass, so all of it is read before the wait.
    if PDL:
        gdc_launch_dependents()
    token = tl.program_id(1)
    row, count = tl.load(rows_ptr + token), tl.load(count_ptr)
    later_row = tl.load(rows_ptr + tl.minimum(token + AHEAD, tl.num_programs(1) - 1))
    if token >= count:
        if PDL:
            gdc_wait()
        return
    later_row = tl.where(token + AHEAD < count, later_row, row)
    position, later_position = tl.load(computed_ptr + row), tl.load(computed_ptr + later_row)
    position, slots_ptr = position.to(tl.int32), page_table_ptr + row * table_stride
    slot = slot_after(slots_ptr, position, PAGE_TOKENS)
    to_slot = slot_after(slots_ptr, position + 1, PAGE_TOKENS)
    slot_ptr, to_ptr = cache_ptr + slot * slot_stride, cache_ptr + to_slot * slot_stride
    later_slot = slot_after(page_table_ptr + later_row * table_stride, later_position, PAGE_TOKENS)
    tile, ns, logged = own_tile(L, BLOCK_P), tl.arange(0, BLOCK_N), log_length(position)
    head, group, cs, in_c = tile
    b_at, in_n = L.channels + group * N + ns, ns < N
    c_at = b_at + L.groups * N

    matrix = load_stored(slot_ptr, tile, ns, position, L)
    indices, scales_ptr = tl.arange(0, PERIOD), scales_of(slot_ptr, L)
    scales = tl.load(scales_ptr + indices, indices < logged, 0.0)
    matrix_scale = tl.load(scales_ptr + PERIOD - 1, logged > 0, 1.0)
    entry_ptrs = slot_ptr + L.entries + indices[:, None] * L.entry_floats
    is_logged = (indices < logged)[:, None]
    old_b = tl.load(entry_ptrs + b_at[None, :], is_logged & in_n[None, :], 0.0)
    x_conv = _load_conv(slot_ptr, taps_ptr, bias_ptr, cs, in_c, position, L.conv_channels)
    b_conv = _load_conv(slot_ptr, taps_ptr, bias_ptr, b_at, in_n, position, L.conv_channels)
    c_conv = _load_conv(slot_ptr, taps_ptr, bias_ptr, c_at, in_n, position, L.conv_channels)
    rate, dt_bias = tl.load(rates_ptr + head), tl.load(dt_bias_ptr + head)
    skip = tl.load(skip_ptr + head)
    if AHEAD:
        later_ptr = cache_ptr + later_slot * slot_stride + L.matrices
        later_ptr += tl.program_id(0) * (BLOCK_P * N)
        prefetch(later_ptr, later_ptr + BLOCK_P * N, token + AHEAD < count)
    # Last, because its change of layout waits for it.
    old_x = tl.load(entry_ptrs + cs[None, :], is_logged & in_c[None, :], 0.0)

    if PDL:
        gdc_wait()
    x_ptr = projected_ptr + token * STRIDE + L.channels
    x_inputs = _with_new(x_conv, x_ptr, cs, in_c, position)
    b_inputs = _with_new(b_conv, x_ptr, b_at, in_n, position)
    c_inputs = _with_new(c_conv, x_ptr, c_at, in_n, position)
    dt = time_step(tl.load(x_ptr + L.conv_channels + head), dt_bias, dt_min, dt_max)
    x, b = _convolved(x_conv, x_inputs), _convolved(b_conv, b_inputs)
    c, decay = _convolved(c_conv, c_inputs), tl.exp(-rate * dt)

    # The new token counts as one more entry.
    is_new, scales = (indices == logged)[:, None], scales * decay
    dots = tl.sum(tl.where(is_new, b[None, :], old_b) * c[None, :], 1)[:, None]
    y = tl.where(scales[:, None] != 0, old_x * (dots * scales[:, None]), 0.0)
    y = tl.sum(tl.where(is_new, (dots * dt + skip) * x[None, :], y), 0)
    y += tl.sum(matrix * c[None, :], 1) * (matrix_scale * decay)
    tl.store(out_ptr + token * L.channels + cs, y, in_c)

    # A group's first tile writes its B and C. No tile reads the row that a new input takes.
    is_first = tl.program_id(0) % (L.heads * L.head_tiles // L.groups) == 0
    rows = (tl.arange(0, 4) == position % 4) | below(tl.arange(0, 4), 4, to_slot != slot)
    ring_ptrs, rows = to_ptr + tl.arange(0, 4)[:, None] * L.conv_channels, rows[:, None]
    tl.store(ring_ptrs + cs[None, :], x_inputs, rows & in_c[None, :])
    if is_first:
        tl.store(ring_ptrs + b_at[None, :], b_inputs, rows & in_n[None, :])
        tl.store(ring_ptrs + c_at[None, :], c_inputs, rows & in_n[None, :])
    if position % PERIOD == 0:
        matrix = apply_log(matrix, slot_ptr, tile, ns, logged, L) * decay
        store_matrix(matrix + (x * dt)[:, None] * b[None, :], to_ptr, tile, ns, L)
    else:
        entry_ptr = slot_ptr + L.entries + logged * L.entry_floats
        tl.store(entry_ptr + cs, x * dt, in_c)
        tl.store(entry_ptr + b_at, b, below(ns, N, is_first))
        decayed = tl.where(indices == PERIOD - 1, matrix_scale * decay, scales)
        tl.debug_barrier()  # other threads may still read the scales
        tl.store(scales_ptr + indices, tl.where(indices == logged, 1.0, decayed))


@triton.jit
def _load_conv(
    ring_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    cs: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The past inputs in the ring's order, the tap for each row, and the bias in one row."""
    rows, cs_2d = tl.arange(0, 4)[:, None], cs[None, :]
    ages = (position - rows) & 3
    is_past = (ages > 0) & (ages <= position) & inside[None, :]
    past = tl.load(ring_ptr + (rows * CHANNELS + cs_2d), is_past, 0.0)
    taps = tl.load(taps_ptr + ((3 - ages) * CHANNELS + cs_2d), inside[None, :], 0.0)
    return past, taps, tl.load(bias_ptr + (rows * 0 + cs_2d), (rows == 0) & inside[None, :], 0.0)


@triton.jit
def _with_new(
    conv: tl.tuple, x_ptr: tl.tensor, cs: tl.tensor, inside: tl.tensor, position: tl.tensor
) -> tl.tensor:
    rows = tl.arange(0, 4)[:, None]
    is_new = (rows == position % 4) & inside[None, :]
    return conv[0] + tl.load(x_ptr + (rows * 0 + cs[None, :]), is_new, 0.0).to(tl.float32)


@triton.jit
def _convolved(conv: tl.tuple, inputs: tl.tensor) -> tl.tensor:
    return activated(tl.sum(inputs * conv[1] + conv[2], 0), "silu")
