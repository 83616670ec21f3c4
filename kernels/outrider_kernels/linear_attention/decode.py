"""One token of the gated delta rule for each sequence, in one Triton kernel."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.linear_attention.fused import (
    activated,
    load_dt,
    load_three,
    softplus,
    store_three,
)
from outrider_kernels.linear_attention.plan import slot_after
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.state import (
    PERIOD,
    below,
    clear_log,
    log_entry,
    log_length,
    log_scales,
    prefetch_head,
)
from outrider_kernels.transfer import StaticBuffer

# Only two programs fit an SM, which leaves memory idle at times. So each prefetches for another.
_PREFETCH_PROGRAMS = 128


class DecodeDeltaRule:
    """A program runs one head of one sequence: convolution, gates, state update and gated norm.

    It reads the matrix once, and mostly writes only to the log of `state.py`. With a decay for each
    channel it always writes the matrix.
    """

    def __init__(
        self,
        spec: DeltaRuleSpec,
        page_tokens: int,
        device: torch.device,
        graph_rows: int | None,
        *,
        pdl: bool = False,
    ) -> None:
        assert page_tokens % PERIOD.value == 0, "a new slot needs the whole matrix"
        self._spec = spec
        self._page_tokens = page_tokens
        self._graph_rows = graph_rows
        self._pdl = pdl
        self._count = StaticBuffer(1, torch.int32, device)

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences
        self._count.write(np.array([len(sequences.kv_counts)], np.int32))

    def run(
        self,
        projected: Tensor,
        beta_dt: Tensor,
        weights: DeltaRuleWeights,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        batch, spec = self._sequences, self._spec
        blocks = [triton.next_power_of_2(dim) for dim in (spec.key_dim, spec.value_dim)]
        floats = (spec.key_dim, spec.value_dim, cache.stride(0), cache.storage_offset())
        prefetches = self._pdl and math.gcd(*floats) % 4 == 0
        _delta_rule_decode[(spec.values, self._graph_rows or len(batch.kv_counts))](
            *(projected, projected.stride(0), beta_dt, beta_dt.stride(0), *weights[:5]),
            *(cache, *cache.stride()[:2], out, batch.page_table, batch.page_table.stride(0)),
            *(batch.computed_tokens, batch.rows, self._count.tensor),
            *(*spec, *blocks, self._page_tokens, weights.gate_activation),
            AHEAD=max(_PREFETCH_PROGRAMS // spec.values, 1) if prefetches else 0,
            # With more threads than channels, Triton repeats the convolution in every thread.
            num_warps=max(min(*blocks, 256) // 32, 1),
            **launch_options(self._pdl),
        )


@triton.jit(do_not_specialize=["beta_dt_ptr", "table_stride", "rows_ptr"])
def _delta_rule_decode(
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
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count_ptr: tl.tensor,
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
    # The state was written in an earlier pass, so all of it is read before the wait.
    if PDL:
        gdc_launch_dependents()
    head, token = tl.program_id(0), tl.program_id(1)
    row, count = tl.load(rows_ptr + token), tl.load(count_ptr)
    later_row = tl.load(rows_ptr + tl.minimum(token + AHEAD, tl.num_programs(1) - 1))
    if token >= count:
        if PDL:
            gdc_wait()
        return
    later_row = tl.where(token + AHEAD < count, later_row, row)
    position, later_position = tl.load(computed_ptr + row), tl.load(computed_ptr + later_row)
    position, later_position = position.to(tl.int32), later_position.to(tl.int32)
    slots_ptr = page_table_ptr + row * table_stride
    slot = slot_after(slots_ptr, position, PAGE_TOKENS)
    to_slot = slot_after(slots_ptr, position + 1, PAGE_TOKENS)
    later_slot = slot_after(page_table_ptr + later_row * table_stride, later_position, PAGE_TOKENS)
    cache_ptr += head * head_stride
    state_ptr, to_ptr = cache_ptr + slot * slot_stride, cache_ptr + to_slot * slot_stride
    logged = 0 if BY_CHANNEL else log_length(position)

    ks, vs, indices = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V), tl.arange(0, PERIOD)
    in_k, in_v = ks < K, vs < V
    had_k, had_v = below(ks, K, position > 0), below(vs, V, position > 0)
    cells, scales_ptr = ks[:, None] * V + vs[None, :], log_scales(state_ptr, K, V)
    matrix = tl.load(
        state_ptr + cells, had_k[:, None] & in_v[None, :], 0.0, eviction_policy="evict_first"
    )
    if not BY_CHANNEL:
        no_log = (indices == PERIOD - 1).to(tl.float32)
        scales = tl.load(scales_ptr + indices, below(indices, PERIOD, logged > 0), no_log)
        matrix_scale = tl.load(scales_ptr + PERIOD - 1, logged > 0, 1.0)
        entries = load_log(state_ptr, ks, vs, logged, K, V)
    rate, bias = tl.load(decay_ptr + head), load_dt(dt_bias_ptr, head, ks, K, BY_CHANNEL)
    norm_weight = tl.load(norm_ptr + vs, in_v, 0.0)
    if AHEAD:
        later_ptr = cache_ptr + later_slot * slot_stride
        later_logged = 0 if BY_CHANNEL else log_length(later_position)
        prefetch_head(later_ptr, later_logged, token + AHEAD < count, K, V)

    q_at = head // (VALUE_HEADS // KEY_HEADS) * K + ks
    k_at, v_at = KEY_HEADS * K + q_at, 2 * KEY_HEADS * K + head * V + vs
    q_past, k_past, v_past = K * V + ks, K * V + K + ks, K * V + 2 * K + vs
    q_conv = _begin_conv(state_ptr + q_past, had_k, conv_ptr + q_at, in_k, CONV_DIM, CHANNELS)
    k_conv = _begin_conv(state_ptr + k_past, had_k, conv_ptr + k_at, in_k, CONV_DIM, CHANNELS)
    v_conv = _begin_conv(state_ptr + v_past, had_v, conv_ptr + v_at, in_v, CONV_DIM, CHANNELS)
    if not BY_CHANNEL:
        matrix *= matrix_scale
        for index in tl.static_range(PERIOD - 1):
            scale, old_key, old_delta = entries[index]
            if scale != 0:
                matrix += old_key[:, None] * (old_delta * scale)[None, :]

    if PDL:
        gdc_wait()
    x_ptr = projected_ptr + token * projected_stride
    q_in = tl.load(x_ptr + q_at, in_k, 0.0).to(tl.float32)
    k_in = tl.load(x_ptr + k_at, in_k, 0.0).to(tl.float32)
    v_in = tl.load(x_ptr + v_at, in_v, 0.0).to(tl.float32)
    gates = tl.load(x_ptr + CHANNELS + head * V + vs, in_v, 0.0).to(tl.float32)
    beta_dt_ptr += token * beta_dt_stride
    beta = tl.sigmoid(tl.load(beta_dt_ptr + head).to(tl.float32))
    dt = load_dt(beta_dt_ptr + VALUE_HEADS, head, ks, K, BY_CHANNEL) + bias
    decay = tl.exp(-rate * softplus(dt))
    if BY_CHANNEL:
        matrix, decay = matrix * decay[:, None], 1.0
    query, key, value = _end_conv(q_conv, q_in), _end_conv(k_conv, k_in), _end_conv(v_conv, v_in)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * K)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    delta = (value - tl.sum(matrix * key[:, None], 0) * decay) * beta
    y = tl.sum(matrix * query[:, None], 0) * decay + tl.sum(query * key) * delta
    y *= tl.rsqrt(tl.sum(y * y) / V + eps) * norm_weight * activated(gates, GATE)
    tl.store(out_ptr + (token * VALUE_HEADS + head) * V + vs, y, in_v)

    tl.debug_barrier()  # several threads read a value that one of them will overwrite
    _store_conv(to_ptr + q_past, q_conv, q_in, in_k, CONV_DIM)
    _store_conv(to_ptr + k_past, k_conv, k_in, in_k, CONV_DIM)
    _store_conv(to_ptr + v_past, v_conv, v_in, in_v, CONV_DIM)
    if BY_CHANNEL or position % PERIOD == 0:
        matrix = matrix * decay + key[:, None] * delta[None, :]
        tl.store(to_ptr + cells, matrix, in_k[:, None] & in_v[None, :])
        clear_log(to_ptr, K, V)
    else:
        entry_ptr = log_entry(state_ptr, logged, K, V)
        tl.store(entry_ptr + ks, key, in_k)
        tl.store(entry_ptr + K + vs, delta, in_v)
        tl.store(scales_ptr + indices, tl.where(indices == logged, 1.0, scales * decay))


@triton.jit
def load_log(
    head_ptr: tl.tensor,
    ks: tl.tensor,
    vs: tl.tensor,
    logged: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Each entry's scale, key and delta. Unlike in `load_matrix`, all load at once."""
    entries = ()
    for index in tl.static_range(PERIOD - 1):
        entry_ptr, is_logged = log_entry(head_ptr, index, K, V), index < logged
        scale = tl.load(log_scales(head_ptr, K, V) + index, is_logged, 0.0)
        key = tl.load(entry_ptr + ks, below(ks, K, is_logged), 0.0)
        delta = tl.load(entry_ptr + K + vs, below(vs, V, is_logged), 0.0)
        entries += ((scale, key, delta),)  # type: ignore[assignment]
    return entries


@triton.jit
def _begin_conv(
    past_ptr: tl.tensor,
    had: tl.tensor,
    conv_ptr: tl.tensor,
    inside: tl.tensor,
    CONV_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The two past inputs that stay, all three's share of the sum, and the new one's weight."""
    x0, x1, x2 = load_three(past_ptr, had, CONV_DIM)
    w0, w1, w2 = load_three(conv_ptr, inside, CHANNELS)
    return x1, x2, x0 * w0 + x1 * w1 + x2 * w2, tl.load(conv_ptr + 3 * CHANNELS, inside, 0.0)


@triton.jit
def _end_conv(begun: tl.tuple, x: tl.tensor) -> tl.tensor:
    _, _, total, weight = begun
    return activated(total + x * weight, "silu")


@triton.jit
def _store_conv(
    past_ptr: tl.tensor, begun: tl.tuple, x: tl.tensor, inside: tl.tensor, CONV_DIM: tl.constexpr
) -> None:
    store_three(past_ptr, begun[0], begun[1], x, inside, CONV_DIM)
