"""The chunked delta rule's matrix products. The package's docstring has the equations."""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.fused import load_dt, softplus
from outrider_kernels.linear_attention.plan import (
    CHUNK,
    CHUNK_TOKENS,
    VARYING,
    chunk_of_program,
    run_of_slot,
    tokens_of,
)
from outrider_kernels.linear_attention.state import below, clear_log, load_matrix

_LEVELS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)
_LOG2_E = tl.constexpr(1.4426950408889634)
# A decay below 2**-30 leaves nothing in float32, and would take precision from the sums after it.
_MIN_LOG2_DECAY = tl.constexpr(-30.0)


@triton.jit(do_not_specialize=["starts_ptr", "beta_dt_ptr"])
def solve(
    chunks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    qk_ptr: tl.tensor,
    beta_dt_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    mixers_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    BETA_DT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
) -> None:
    """Finds T, P and g for one head of one chunk."""
    QK: tl.constexpr = 2 * KEY_HEADS * K
    _, offset, start, count = chunk_of_program(chunks_ptr, starts_ptr)
    if offset >= count:
        return
    head, first = tl.program_id(0), start + offset
    steps, ks = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    i, j, is_real = steps[:, None], steps[None, :], offset + steps < count
    q_ptrs = qk_ptr + first * QK + head // (VALUE_HEADS // KEY_HEADS) * K + (i * QK + ks)
    queries = tl.load(q_ptrs, is_real[:, None] & (ks < K), 0.0)
    keys = tl.load(q_ptrs + KEY_HEADS * K, is_real[:, None] & (ks < K), 0.0)

    beta_ptrs = beta_dt_ptr + first * BETA_DT_STRIDE + head + steps * BETA_DT_STRIDE
    beta = tl.sigmoid(tl.load(beta_ptrs, is_real, 0.0).to(tl.float32))
    rate, bias = tl.load(rates_ptr + head), load_dt(dt_bias_ptr, head, ks, K, BY_CHANNEL)
    t_ptrs = (
        mixers_ptr + (first * VALUE_HEADS + head) * 2 * CHUNK + (i * VALUE_HEADS * 2 * CHUNK + j)
    )
    if BY_CHANNEL:
        beta_dt_ptr += first * BETA_DT_STRIDE + VALUE_HEADS + head * K
        inside = is_real[:, None] & (ks < K)
        dt = tl.load(beta_dt_ptr + (i * BETA_DT_STRIDE + ks), inside, 0.0).to(tl.float32) + bias
        g = summed_decays(rate, softplus(dt))
        g_ptrs = decays_ptr + (first * VALUE_HEADS + head) * K + ks
        tl.store(g_ptrs + i * (VALUE_HEADS * K), g, inside)
        tl.debug_barrier()  # other threads read it
        p, lower = _decayed_products(queries, keys, g, g_ptrs, count - offset, VALUE_HEADS, K)
        tl.store(t_ptrs + CHUNK, p, is_real[:, None])
        lower *= -beta[:, None]
    else:
        dt = tl.load(beta_ptrs + VALUE_HEADS, is_real, 0.0).to(tl.float32) + bias
        g = summed_decays(rate, softplus(dt))
        tl.store(decays_ptr + first * VALUE_HEADS + head + steps * VALUE_HEADS, g, is_real)
        decay = tl.where(j <= i, tl.exp2(g[:, None] - g[None, :]), 0.0)
        tl.store(t_ptrs + CHUNK, _dot(queries, tl.trans(keys)) * decay, is_real[:, None])
        lower = tl.where(j < i, _dot(keys, tl.trans(keys)) * decay * -beta[:, None], 0.0)
    # No entry of the inverse exceeds 1, so float16 is safe, and as exact as TF32.
    inverse = _inverse(lower.to(tl.float32 if keys.dtype == tl.float32 else tl.float16), i, j)
    tl.store(t_ptrs, inverse * beta[None, :], is_real[:, None])


@triton.jit
def _decayed_products(
    queries: tl.tensor,
    keys: tl.tensor,
    g: tl.tensor,
    g_ptrs: tl.tensor,
    count: tl.tensor,
    VALUE_HEADS: tl.constexpr,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """P, and the strictly lower part of K @ K.T, with each channel's decay inside the sums.

    exp(g[i]) * exp(-g[j]) would overflow. So each round takes the pairs that lie in the two halves
    of a block, and decays both tokens to the block's middle. No factor then exceeds 1.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    in_k = tl.arange(0, keys.shape[1])[None, :] < K
    p = tl.where(i == j, tl.sum(queries.to(tl.float32) * keys.to(tl.float32), 1)[:, None], 0.0)
    lower = tl.zeros_like(p)
    for level in tl.range(_LEVELS, num_stages=1):
        middles = (((i >> level) | 1) << level) - 1
        g_middle = tl.load(g_ptrs + middles * (VALUE_HEADS * K), (middles < count) & in_k, 0.0)
        factors = tl.exp2(-tl.abs(g - g_middle))
        decayed, is_pair = (keys * factors).to(keys.dtype), ((i ^ j) >> level == 1) & (j < i)
        p = tl.where(is_pair, _dot((queries * factors).to(keys.dtype), tl.trans(decayed)), p)
        lower = tl.where(is_pair, _dot(decayed, tl.trans(decayed)), lower)
    return p, lower


@triton.jit
def summed_decays(rate: tl.tensor, dt: tl.tensor) -> tl.tensor:
    """The logarithms to base 2 of a chunk's decays, summed from its start."""
    return tl.cumsum(tl.maximum(-_LOG2_E * rate * dt, _MIN_LOG2_DECAY), 0)


@triton.jit
def _inverse(lower: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Of I - lower. Each round joins pairs of inverted diagonal blocks into blocks twice the size.

    A power series takes as many products, but its terms reach 1e17 where keys repeat.
    """
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, lower.to(tl.float32), 0.0))
    for level in range(1, _LEVELS):
        blocks = inverse.to(lower.dtype)
        corners = tl.where((i ^ j) >> level == 1, _dot(blocks, lower), 0.0)
        inverse = _dot(corners.to(lower.dtype), blocks, inverse)
    return inverse


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit(do_not_specialize=VARYING)
def recur(
    qk_ptr: tl.tensor,
    mixers_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    slot_stride: tl.tensor,
    HEAD_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
) -> None:
    """Takes some columns of a head's matrix through a sequence, and turns values into outputs.

    Everything is transposed, so that each product's result is the next one's left operand, and
    stays in registers.
    """
    QK: tl.constexpr = 2 * KEY_HEADS * K
    head, sequence = tl.program_id(1), tl.program_id(2)
    start, count = tokens_of(starts_ptr, sequence)
    if count == 0:
        return
    row = tl.load(rows_ptr + sequence)
    slots_ptr, computed = (
        page_table_ptr + row * table_stride,
        tl.load(computed_ptr + row).to(tl.int32),
    )
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    cache_ptr += head * HEAD_STRIDE
    qk_ptr += start * QK + key_head * K
    mixers_ptr += (start * VALUE_HEADS + head) * 2 * CHUNK
    DECAYS: tl.constexpr = VALUE_HEADS * K if BY_CHANNEL else VALUE_HEADS  # of a token
    decays_ptr += start * DECAYS + head * (DECAYS // VALUE_HEADS)
    out_ptr += (start * VALUE_HEADS + head) * V

    steps, ks = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    vs = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_k, in_v = (ks < K)[None, :], (vs < V)[None, :]
    slot = tl.load(slots_ptr + tl.maximum(computed - 1, 0) // PAGE_TOKENS)
    state_ptr = cache_ptr + slot.to(tl.int64) * slot_stride
    matrix = tl.trans(load_matrix(state_ptr, ks, vs, computed, K, V))

    first, source_slot = tl.zeros_like(count), slot
    while first < count:  # over the runs of tokens that share a slot
        slot, end = run_of_slot(slots_ptr, computed + first, computed + count, PAGE_TOKENS)
        end -= computed
        g_before = _load_g(decays_ptr + (first - 1) * DECAYS, first % CHUNK > 0, ks, K, BY_CHANNEL)
        for chunk in tl.range(first // CHUNK, tl.cdiv(end, CHUNK), num_stages=STAGES):
            tokens = steps + chunk * CHUNK
            inside, at = (first <= tokens) & (tokens < end), tl.cast(chunk * CHUNK, tl.int64)
            rows, i = inside[:, None], steps[:, None]
            q_ptrs = qk_ptr + at * QK + (i * QK + ks[None, :])
            t_ptrs = mixers_ptr + at * (VALUE_HEADS * 2 * CHUNK)
            t_ptrs += i * (VALUE_HEADS * 2 * CHUNK) + steps[None, :]
            v_ptrs = out_ptr + at * (VALUE_HEADS * V) + (i * (VALUE_HEADS * V) + vs[None, :])
            last_ptr = decays_ptr + (tl.minimum(at + CHUNK, end) - 1) * DECAYS
            if BY_CHANNEL:
                g = tl.load(decays_ptr + at * DECAYS + (i * DECAYS + ks[None, :]), rows & in_k, 0.0)
                g_last = tl.load(last_ptr + ks[None, :], in_k, 0.0)
            else:
                g = tl.load(decays_ptr + tokens * VALUE_HEADS, inside, 0.0)[None, :]
                g_last = tl.load(last_ptr)
            from_start = tl.exp2(tl.minimum(g - g_before, 0.0))

            # Tiles load just before their use: in float32, all at once would not fit a small GPU.
            queries = tl.load(q_ptrs, rows & in_k, 0.0)
            rounded = matrix.to(queries.dtype)
            outputs = _read(rounded, queries, from_start, BY_CHANNEL)
            keys = tl.load(q_ptrs + KEY_HEADS * K, rows & in_k, 0.0)
            recalled = _read(rounded, keys, -from_start, BY_CHANNEL).to(keys.dtype)
            # As an operand, the values are prefetched to shared memory, and take no registers.
            values, t = tl.load(v_ptrs, rows & in_v, 0.0), tl.load(t_ptrs, rows, 0.0)
            deltas = _dot(recalled, tl.trans(t), _dot(tl.trans(values), tl.trans(t)))
            p = tl.load(t_ptrs + CHUNK, rows, 0.0)
            outputs = _dot(deltas.to(keys.dtype), tl.trans(p), outputs)
            if BY_CHANNEL:
                keys = (keys * tl.exp2(g_last - g)).to(keys.dtype)
            else:
                deltas *= tl.exp2(g_last - g)
            matrix = _dot(deltas.to(keys.dtype), keys, matrix * tl.exp2(g_last - g_before))
            tl.store(v_ptrs, tl.trans(outputs.to(keys.dtype)), rows & in_v)
            g_before = tl.zeros_like(g_before)

        to_ptr = cache_ptr + slot.to(tl.int64) * slot_stride
        tl.store(to_ptr + (ks[None, :] * V + vs[:, None]), matrix, in_k & (vs < V)[:, None])
        if tl.program_id(0) == 0:
            if slot != source_slot:  # other programs may still read that one's log
                clear_log(to_ptr, K, V)
            _store_conv_state(
                projected_ptr + (start + end - 3) * STRIDE,
                state_ptr + K * V,
                to_ptr + K * V,
                end - first,
                computed + first > 0,
                (key_head * K, (KEY_HEADS + key_head) * K, QK + head * V),
                STRIDE,
                K,
                V,
            )
        first, state_ptr = end, to_ptr


@triton.jit
def _load_g(
    g_ptr: tl.tensor, exists: tl.tensor, ks: tl.tensor, K: tl.constexpr, BY_CHANNEL: tl.constexpr
) -> tl.tensor:
    """Of one token."""
    if BY_CHANNEL:
        g = tl.load(g_ptr + ks, below(ks, K, exists), 0.0)[None, :]
    else:
        g = tl.load(g_ptr, exists, 0.0)
    return g


@triton.jit
def _read(matrix: tl.tensor, x: tl.tensor, decay: tl.tensor, BY_CHANNEL: tl.constexpr) -> tl.tensor:
    """What the queries or keys `x` find in the transposed matrix, once it has decayed."""
    if BY_CHANNEL:
        found = _dot(matrix, tl.trans((x * decay).to(x.dtype)))
    else:
        found = _dot(matrix, tl.trans(x)) * decay
    return found


@triton.jit
def _store_conv_state(
    x_ptr: tl.tensor,
    from_ptr: tl.tensor,
    to_ptr: tl.tensor,
    new_tokens: tl.tensor,
    has_past: tl.tensor,
    channels: tl.tuple,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """The last three inputs are at `x_ptr`, but for those older than the `new_tokens`."""
    WIDTH: tl.constexpr = 2 * K + V
    q_at, k_at, v_at = channels
    for block in range(0, WIDTH, 512):
        taps, dims = tl.arange(0, 4)[:, None], block + tl.arange(0, 512)[None, :]
        at = dims + tl.where(dims < K, q_at, tl.where(dims < 2 * K, k_at - K, v_at - 2 * K))
        inside, is_new = (taps < 3) & (dims < WIDTH), taps + new_tokens >= 3
        new = tl.load(x_ptr + (taps * STRIDE + at), inside & is_new, 0.0).to(tl.float32)
        is_old = inside & (taps + new_tokens < 3 * has_past.to(tl.int32))
        tl.debug_barrier()  # other threads may have written it just now
        old = tl.load(from_ptr + ((taps + new_tokens) * WIDTH + dims), is_old, 0.0)
        tl.debug_barrier()  # and will overwrite it
        tl.store(to_ptr + (taps * WIDTH + dims), new + old, inside)
