"""The kernel that gives a layer's outputs for a few tokens, and saves what a commit needs."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider_kernels.linear_attention.decode import load_log
from outrider_kernels.linear_attention.fused import activated, load_dt, load_three, softplus
from outrider_kernels.linear_attention.plan import note_place, slot_after
from outrider_kernels.linear_attention.state import (
    PERIOD,
    below,
    log_length,
    log_scales,
    prefetch_head,
)


@triton.jit(do_not_specialize=["beta_dt_ptr", "layer", "table_stride", "rows_ptr", "queries"])
def verify(
    projected_ptr: tl.tensor,
    projected_stride: tl.tensor,
    beta_dt_ptr: tl.tensor,
    beta_dt_stride: tl.tensor,
    conv_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    cache_ptr: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    out_ptr: tl.tensor,
    places_ptr: tl.tensor,
    layer: tl.tensor,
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
    GATE: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    CONV_DIM: tl.constexpr = 2 * K + V
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    # The state was written in an earlier pass, so all of it is read before the wait.
    if PDL:
        gdc_launch_dependents()
    head, sequence, count = tl.program_id(0), tl.program_id(1), tl.load(count_ptr)
    if sequence >= count:
        if PDL:
            gdc_wait()
        return
    row = tl.load(rows_ptr + sequence)
    later_row = tl.load(rows_ptr + tl.minimum(sequence + AHEAD, count - 1))
    position, later_position = tl.load(computed_ptr + row), tl.load(computed_ptr + later_row)
    position, later_position = position.to(tl.int32), later_position.to(tl.int32)
    slot = slot_after(page_table_ptr + row * table_stride, position, PAGE_TOKENS)
    later_slot = slot_after(page_table_ptr + later_row * table_stride, later_position, PAGE_TOKENS)
    state_ptr = cache_ptr + head * head_stride + slot * slot_stride

    ks, vs = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    in_k, in_v = ks < K, vs < V
    had_k, had_v = below(ks, K, position > 0), below(vs, V, position > 0)
    cell_ptrs = state_ptr + (ks[:, None] * V + vs[None, :])
    matrix = tl.load(cell_ptrs, had_k[:, None] & in_v[None, :], 0.0, eviction_policy="evict_first")
    if not BY_CHANNEL:
        logged = log_length(position)
        matrix_scale = tl.load(log_scales(state_ptr, K, V) + PERIOD - 1, logged > 0, 1.0)
        entries = load_log(state_ptr, ks, vs, logged, K, V)
    rate, bias = tl.load(decay_ptr + head), load_dt(dt_bias_ptr, head, ks, K, BY_CHANNEL)
    norm_weight = tl.load(norm_ptr + vs, in_v, 0.0)
    if AHEAD:
        later_ptr = cache_ptr + head * head_stride + later_slot * slot_stride
        later_logged = 0 if BY_CHANNEL else log_length(later_position)
        prefetch_head(later_ptr, later_logged, sequence + AHEAD < count, K, V)

    q_at = head // GROUP * K + ks
    k_at, v_at = KEY_HEADS * K + q_at, 2 * KEY_HEADS * K + head * V + vs
    q0, q1, q2 = load_three(state_ptr + K * V + ks, had_k, CONV_DIM)
    k0, k1, k2 = load_three(state_ptr + K * V + K + ks, had_k, CONV_DIM)
    v0, v1, v2 = load_three(state_ptr + K * V + 2 * K + vs, had_v, CONV_DIM)
    q_taps = _load_taps(conv_ptr + q_at, in_k, CHANNELS)
    k_taps = _load_taps(conv_ptr + k_at, in_k, CHANNELS)
    v_taps = _load_taps(conv_ptr + v_at, in_v, CHANNELS)
    if not BY_CHANNEL:
        matrix *= matrix_scale
        for index in tl.static_range(PERIOD - 1):
            scale, old_key, old_delta = entries[index]
            if scale != 0:
                matrix += old_key[:, None] * (old_delta * scale)[None, :]

    if PDL:
        gdc_wait()
    note_place(places_ptr, layer, cache_ptr, slot_stride)
    first = sequence * queries
    first_saved = layer.to(tl.int64) * tl.num_programs(1) * queries + first
    x_ptr, scalars_ptr = projected_ptr + first * projected_stride, beta_dt_ptr
    scalars_ptr += first * beta_dt_stride
    saves_k = below(ks, K, head % GROUP == 0)
    # Each token's inputs load during the token before.
    q_in, k_in = tl.load(x_ptr + q_at, in_k, 0.0), tl.load(x_ptr + k_at, in_k, 0.0)
    v_in = tl.load(x_ptr + v_at, in_v, 0.0)
    gates_in = tl.load(x_ptr + VALUE_HEADS * V + v_at, in_v, 0.0)
    beta_in = tl.load(scalars_ptr + head)
    dt_in = load_dt(scalars_ptr + VALUE_HEADS, head, ks, K, BY_CHANNEL)
    for token in range(queries):
        saved = first_saved + token
        tl.store(inputs_ptr + saved * CHANNELS + q_at, q_in, saves_k)
        tl.store(inputs_ptr + saved * CHANNELS + k_at, k_in, saves_k)
        tl.store(inputs_ptr + saved * CHANNELS + v_at, v_in, in_v)
        q3, k3, v3 = q_in.to(tl.float32), k_in.to(tl.float32), v_in.to(tl.float32)
        gates, beta = gates_in.to(tl.float32), tl.sigmoid(beta_in.to(tl.float32))
        log_decay = -rate * softplus(dt_in + bias)

        following = tl.minimum(token + 1, queries - 1)
        next_ptr = x_ptr + following * projected_stride
        q_in, k_in = tl.load(next_ptr + q_at, in_k, 0.0), tl.load(next_ptr + k_at, in_k, 0.0)
        v_in = tl.load(next_ptr + v_at, in_v, 0.0)
        gates_in = tl.load(next_ptr + VALUE_HEADS * V + v_at, in_v, 0.0)
        next_scalars_ptr = scalars_ptr + following * beta_dt_stride
        beta_in = tl.load(next_scalars_ptr + head)
        dt_in = load_dt(next_scalars_ptr + VALUE_HEADS, head, ks, K, BY_CHANNEL)

        query = _convolved(q0, q1, q2, q3, q_taps)
        key = _convolved(k0, k1, k2, k3, k_taps)
        value = _convolved(v0, v1, v2, v3, v_taps)
        q0, q1, q2, k0, k1, k2, v0, v1, v2 = q1, q2, q3, k1, k2, k3, v1, v2, v3
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * K)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        if BY_CHANNEL:
            matrix *= tl.exp(log_decay)[:, None]
            tl.store(decays_ptr + (saved * VALUE_HEADS + head) * K + ks, log_decay, in_k)
        else:
            matrix *= tl.exp(log_decay)
            tl.store(decays_ptr + saved * VALUE_HEADS + head, log_decay)
        delta = (value - tl.sum(matrix * key[:, None], 0)) * beta
        matrix += key[:, None] * delta[None, :]
        y = tl.sum(matrix * query[:, None], 0)
        y *= tl.rsqrt(tl.sum(y * y) / V + eps) * norm_weight * activated(gates, GATE)
        tl.store(out_ptr + ((first + token) * VALUE_HEADS + head) * V + vs, y, in_v)
        tl.store(keys_ptr + saved * (KEY_HEADS * K) + q_at, key, saves_k)
        tl.store(deltas_ptr + (saved * VALUE_HEADS + head) * V + vs, delta, in_v)


@triton.jit
def _load_taps(conv_ptr: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    w0, w1, w2 = load_three(conv_ptr, inside, STRIDE)
    return w0, w1, w2, tl.load(conv_ptr + 3 * STRIDE, inside, 0.0)


@triton.jit
def _convolved(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, taps: tl.tuple
) -> tl.tensor:
    return activated(x0 * taps[0] + x1 * taps[1] + x2 * taps[2] + x3 * taps[3], "silu")
