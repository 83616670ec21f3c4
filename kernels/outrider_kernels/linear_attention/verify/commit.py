"""The kernel that advances all layers' states by the accepted tokens."""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.fused import load_dt, store_three
from outrider_kernels.linear_attention.plan import place_of, slots_of_commit
from outrider_kernels.linear_attention.state import (
    PERIOD,
    below,
    clear_log,
    fits_in_log,
    load_matrix,
    log_entry,
    log_length,
    log_scales,
    rescale_log,
)


@triton.jit(do_not_specialize=["counts_ptr", "table_stride", "rows_ptr", "queries"])
def commit(
    counts_ptr: tl.tensor,
    places_ptr: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    inputs_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count_ptr: tl.tensor,
    queries: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    """A program takes one head of one sequence in one layer."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    DECAYS: tl.constexpr = K if BY_CHANNEL else 1
    head, sequence, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2)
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
    state_ptr = cache_ptr + head * HEAD_STRIDE + slot * slot_stride

    saved = (layer.to(tl.int64) * tl.num_programs(1) + sequence) * queries
    key_at = head // (VALUE_HEADS // KEY_HEADS) * K
    q_ptr = inputs_ptr + saved * CHANNELS + key_at
    v_ptr = inputs_ptr + saved * CHANNELS + 2 * KEY_HEADS * K + head * V
    keys_ptr += saved * (KEY_HEADS * K) + key_at
    deltas_ptr += (saved * VALUE_HEADS + head) * V
    decays_ptr += (saved * VALUE_HEADS + head) * DECAYS
    ks, vs = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)

    # A checkpoint comes second, because it overwrites the state that both start from.
    for turn in range(1 + (left_behind > 0).to(tl.int32)):
        count = tl.where(turn == 0, kept, left_behind)
        to_ptr = cache_ptr + head * HEAD_STRIDE + tl.where(turn == 0, last_slot, slot) * slot_stride
        if fits_in_log(position, count) & (DECAYS == 1):
            new = tl.arange(0, PERIOD)[:, None]
            entry_ptrs = log_entry(state_ptr, log_length(position) + new, K, V)
            in_k, in_v = (new < count) & (ks < K)[None, :], (new < count) & (vs < V)[None, :]
            keys = tl.load(keys_ptr + new * (KEY_HEADS * K) + ks[None, :], in_k)
            deltas = tl.load(deltas_ptr + new * (VALUE_HEADS * V) + vs[None, :], in_v)
            rescale_log(log_scales(state_ptr, K, V), decays_ptr, VALUE_HEADS, position, count)
            tl.store(entry_ptrs + ks[None, :], keys, in_k)
            tl.store(entry_ptrs + K + vs[None, :], deltas, in_v)
        else:
            for first in range(0, K, BLOCK_ROWS):
                own = first + tl.arange(0, BLOCK_ROWS)
                matrix = load_matrix(state_ptr, own, vs, position, K, V)
                for token in range(count):
                    key = tl.load(keys_ptr + token * (KEY_HEADS * K) + own, own < K, 0.0)
                    delta = tl.load(deltas_ptr + token * (VALUE_HEADS * V) + vs, vs < V, 0.0)
                    decay_ptr = decays_ptr + token * (VALUE_HEADS * DECAYS)
                    decay = tl.exp(load_dt(decay_ptr, 0, own, K, BY_CHANNEL))
                    matrix *= decay[:, None] if BY_CHANNEL else decay
                    matrix += key[:, None] * delta[None, :]
                tl.debug_barrier()  # several threads may read a value that one of them overwrites
                inside = (own < K)[:, None] & (vs < V)[None, :]
                tl.store(to_ptr + (own[:, None] * V + vs[None, :]), matrix, inside)
            clear_log(to_ptr, K, V)

        past_ptr, window = state_ptr + K * V, (count, position > 0)
        q0, q1, q2 = _last_inputs(past_ptr, q_ptr, ks, window, K, 2 * K + V, CHANNELS)
        k0, k1, k2 = _last_inputs(
            past_ptr + K, q_ptr + KEY_HEADS * K, ks, window, K, 2 * K + V, CHANNELS
        )
        v0, v1, v2 = _last_inputs(past_ptr + 2 * K, v_ptr, vs, window, V, 2 * K + V, CHANNELS)
        tl.debug_barrier()
        store_three(to_ptr + K * V + ks, q0, q1, q2, ks < K, 2 * K + V)
        store_three(to_ptr + K * V + K + ks, k0, k1, k2, ks < K, 2 * K + V)
        store_three(to_ptr + K * V + 2 * K + vs, v0, v1, v2, vs < V, 2 * K + V)


@triton.jit
def _last_inputs(
    past_ptr: tl.tensor,
    new_ptr: tl.tensor,
    cs: tl.tensor,
    window: tl.tuple,
    SIZE: tl.constexpr,
    PAST_STRIDE: tl.constexpr,
    NEW_STRIDE: tl.constexpr,
) -> tl.tuple:
    """The convolution's state. `window` has the number of new tokens, and if any came before."""
    count, resumes = window
    inputs = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(3):
        token = count - 3 + index
        is_past = below(cs, SIZE, (token < 0) & resumes)
        past = tl.load(past_ptr + (token + 3) * PAST_STRIDE + cs, is_past, 0.0)
        new = tl.load(new_ptr + token * NEW_STRIDE + cs, below(cs, SIZE, token >= 0), 0.0)
        inputs += (past + new.to(tl.float32),)
    return inputs
