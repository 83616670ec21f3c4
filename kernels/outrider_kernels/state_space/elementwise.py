"""Triton kernels for the state-space layers' convolution and gated norm."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.linear_attention.fused import activated
from outrider_kernels.linear_attention.plan import (
    VARYING,
    chunk_of_program,
    run_of_slot,
    slot_after,
    tokens_of,
)
from outrider_kernels.linear_attention.state import below


@triton.jit(do_not_specialize=VARYING)
def convolve(
    chunks_ptr: tl.tensor | None,
    x_ptr: tl.tensor,
    in_gates_ptr: tl.tensor | None,
    out_gates_ptr: tl.tensor | None,
    taps_ptr: tl.tensor,
    bias_ptr: tl.tensor,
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
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Only a sequence's first program uses the cache. Without chunks, sequences have one token."""
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    pdl_wait(PDL)
    if chunks_ptr is None:
        sequence, offset = tl.program_id(1), 0
        if sequence >= tl.load(count_ptr):
            return
        start, count = tokens_of(starts_ptr, sequence)
    else:
        sequence, offset, start, count = chunk_of_program(chunks_ptr, starts_ptr)
    offset += tl.program_id(0) // BLOCKS * BLOCK_T
    if offset >= count:
        return
    cs = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    at = start * STRIDE + cs
    inputs = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(-3, BLOCK_T):
        token = offset + step
        inside = below(cs, CHANNELS, (token >= 0) & (token < count))
        inputs += (_input(x_ptr, in_gates_ptr, at + token.to(tl.int64) * STRIDE, inside),)
    x0, x1, x2 = inputs[0], inputs[1], inputs[2]
    taps = ()  # type: tuple[tl.tensor, ...]
    for tap in tl.static_range(4):
        taps += (tl.load(taps_ptr + tap * CHANNELS + cs, cs < CHANNELS),)
    bias = tl.load(bias_ptr + cs, cs < CHANNELS)

    if offset == 0:
        row = tl.load(rows_ptr + sequence)
        slots_ptr, computed = page_table_ptr + row * table_stride, tl.load(computed_ptr + row)
        computed = computed.to(tl.int32)
        ring_ptr = cache_ptr + slot_after(slots_ptr, computed, PAGE_TOKENS) * slot_stride
        x0 = _past(ring_ptr, cs, computed - 3, CHANNELS)
        x1 = _past(ring_ptr, cs, computed - 2, CHANNELS)
        x2 = _past(ring_ptr, cs, computed - 1, CHANNELS)
        tl.debug_barrier()  # several threads may read a value that one of them will overwrite
        end = computed
        while end < computed + count:
            slot, end = run_of_slot(slots_ptr, end, computed + count, PAGE_TOKENS)
            to_ptr = cache_ptr + slot.to(tl.int64) * slot_stride
            for back in tl.static_range(1, 4):
                last = (end - back - computed).to(tl.int64)
                is_new = below(cs, CHANNELS, last >= 0)
                kept = _input(x_ptr, in_gates_ptr, at + last * STRIDE, is_new)
                kept = tl.where(last >= 0, kept, tl.where(last == -1, x2, x1))
                tl.store(to_ptr + (end + 4 - back) % 4 * CHANNELS + cs, kept, cs < CHANNELS)

    for step in tl.static_range(BLOCK_T):
        x3, inside = inputs[step + 3], below(cs, CHANNELS, offset + step < count)
        # Spelled out, so that each step rounds alike.
        y = tl.fma(x1, taps[1], tl.fma(x0, taps[0], bias))
        y = tl.fma(x3, taps[3], tl.fma(x2, taps[2], y))
        if out_gates_ptr is None:
            y = activated(y, "silu")
        else:
            y *= tl.load(out_gates_ptr + (start + offset + step) * STRIDE + cs, inside)
        tl.store(out_ptr + (start + offset + step) * CHANNELS + cs, y, inside)
        x0, x1, x2 = x1, x2, x3


@triton.jit
def _input(
    x_ptr: tl.tensor, gates_ptr: tl.tensor | None, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if gates_ptr is not None:
        x *= tl.load(gates_ptr + at, inside, 0.0)
    return x


@triton.jit
def _past(
    ring_ptr: tl.tensor, cs: tl.tensor, position: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    inside = below(cs, CHANNELS, position >= 0)
    return tl.load(ring_ptr + (position & 3) * CHANNELS + cs, inside, 0.0)


@triton.jit(do_not_specialize=["starts_ptr"])
def gated_norm(
    y_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    weight_ptr: tl.tensor | None,
    eps: tl.tensor,
    starts_ptr: tl.tensor,
    count_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In place, for one group of one token. Without a weight, it only gates."""
    token = (tl.program_id(0) // (CHANNELS // GROUP)).to(tl.int64)
    cs = tl.program_id(0) % (CHANNELS // GROUP) * GROUP + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < GROUP
    first, end = tl.load(starts_ptr), tl.load(starts_ptr + tl.load(count_ptr))
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + cs, inside)
    pdl_wait(PDL)
    y = tl.load(y_ptr + token * CHANNELS + cs, inside, 0.0).to(tl.float32)
    y *= activated(tl.load(gates_ptr + token * STRIDE + cs, inside, 0.0).to(tl.float32), "silu")
    if weight_ptr is not None:
        y *= tl.rsqrt(tl.sum(y * y) / GROUP + eps) * weight
    is_own = below(tl.arange(0, BLOCK), GROUP, (first <= token) & (token < end))
    tl.store(y_ptr + token * CHANNELS + cs, y, is_own)
