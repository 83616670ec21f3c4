"""The gated delta rule in one Triton kernel."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.linear_attention.reference import DeltaRuleSpec, DeltaRuleWeights
from outrider_kernels.linear_attention.state import clear_log, load_matrix
from outrider_kernels.transfer import StaticBuffer


class FusedDeltaRule:
    """A program runs one head of one sequence, token by token, with the state in registers.

    So chunked prefill changes no bit.
    """

    def __init__(
        self,
        spec: DeltaRuleSpec,
        page_tokens: int,
        device: torch.device,
        graph_sequences: int | None,
    ) -> None:
        self._spec = spec
        self._page_tokens = page_tokens
        self._graph_sequences = graph_sequences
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
        _delta_rule[(spec.values, self._graph_sequences or len(batch.kv_counts))](
            *(projected, projected.stride(0), beta_dt, beta_dt.stride(0), *weights[:5]),
            *(cache, *cache.stride()[:2], out, batch.page_table, batch.page_table.stride(0)),
            *(batch.computed_tokens, batch.rows, batch.query_starts, self._count.tensor),
            *(*spec, *blocks, self._page_tokens, weights.gate_activation),
            num_warps=8,
        )


@triton.jit(
    do_not_specialize=[
        "projected_ptr",
        "beta_dt_ptr",
        "out_ptr",
        "table_stride",
        "rows_ptr",
        "starts_ptr",
    ]
)
def _delta_rule(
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
    starts_ptr: tl.tensor,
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
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    CONV_DIM: tl.constexpr = 2 * K + V
    head, sequence = tl.program_id(0), tl.program_id(1)
    if sequence >= tl.load(count_ptr):
        return
    start, end = tl.load(starts_ptr + sequence), tl.load(starts_ptr + sequence + 1)
    if start == end:
        return
    row = tl.load(rows_ptr + sequence)
    slots_ptr, computed = page_table_ptr + row * table_stride, tl.load(computed_ptr + row)
    cache_ptr += head * head_stride

    ks, vs = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    in_k, in_v = ks < K, vs < V
    cells, in_matrix = ks[:, None] * V + vs[None, :], in_k[:, None] & in_v[None, :]
    q_at = head // (VALUE_HEADS // KEY_HEADS) * K + ks
    k_at, v_at = KEY_HEADS * K + q_at, 2 * KEY_HEADS * K + head * V + vs
    rate, bias = tl.load(decay_ptr + head), load_dt(dt_bias_ptr, head, ks, K, BY_CHANNEL)
    norm_weight = tl.load(norm_ptr + vs, in_v, 0.0)

    resumes = tl.minimum(computed, 1)  # or else the state starts as zeros
    had_k, had_v = ks < K * resumes, vs < V * resumes
    slot = tl.load(slots_ptr + tl.maximum(computed - 1, 0) // PAGE_TOKENS).to(tl.int64)
    state_ptr = cache_ptr + slot * slot_stride
    matrix = load_matrix(state_ptr, ks, vs, computed, K, V)
    q0, q1, q2 = load_three(state_ptr + K * V + ks, had_k, CONV_DIM)
    k0, k1, k2 = load_three(state_ptr + K * V + K + ks, had_k, CONV_DIM)
    v0, v1, v2 = load_three(state_ptr + K * V + 2 * K + vs, had_v, CONV_DIM)
    tl.debug_barrier()  # several threads read a value that one of them will overwrite

    for token in range(start, end):
        x_ptr, position = projected_ptr + token * projected_stride, computed + token - start
        q3 = tl.load(x_ptr + q_at, in_k, 0.0).to(tl.float32)
        k3 = tl.load(x_ptr + k_at, in_k, 0.0).to(tl.float32)
        v3 = tl.load(x_ptr + v_at, in_v, 0.0).to(tl.float32)
        gates = tl.load(x_ptr + CHANNELS + head * V + vs, in_v, 0.0).to(tl.float32)
        scalars_ptr = beta_dt_ptr + token * beta_dt_stride
        beta = tl.sigmoid(tl.load(scalars_ptr + head).to(tl.float32))
        dt = load_dt(scalars_ptr + VALUE_HEADS, head, ks, K, BY_CHANNEL) + bias
        slot = tl.load(slots_ptr + position // PAGE_TOKENS).to(tl.int64)
        next_slot = tl.load(slots_ptr + (position + 1) // PAGE_TOKENS, token + 1 < end, -1)

        query = _convolved(q0, q1, q2, q3, conv_ptr + q_at, in_k, CHANNELS)
        key = _convolved(k0, k1, k2, k3, conv_ptr + k_at, in_k, CHANNELS)
        value = _convolved(v0, v1, v2, v3, conv_ptr + v_at, in_v, CHANNELS)
        q0, q1, q2, k0, k1, k2, v0, v1, v2 = q1, q2, q3, k1, k2, k3, v1, v2, v3
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * K)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

        decay = tl.exp(-rate * softplus(dt))
        matrix *= decay[:, None] if BY_CHANNEL else decay
        delta = (value - tl.sum(matrix * key[:, None], 0)) * beta
        matrix += key[:, None] * delta[None, :]
        y = tl.sum(matrix * query[:, None], 0)
        y *= tl.rsqrt(tl.sum(y * y) / V + eps) * norm_weight * activated(gates, GATE)
        tl.store(out_ptr + (token * VALUE_HEADS + head) * V + vs, y, in_v)

        if next_slot != slot:
            to_ptr = cache_ptr + slot * slot_stride
            tl.store(to_ptr + cells, matrix, in_matrix)
            clear_log(to_ptr, K, V)
            store_three(to_ptr + K * V + ks, q0, q1, q2, in_k, CONV_DIM)
            store_three(to_ptr + K * V + K + ks, k0, k1, k2, in_k, CONV_DIM)
            store_three(to_ptr + K * V + 2 * K + vs, v0, v1, v2, in_v, CONV_DIM)


@triton.jit
def load_dt(
    dt_ptr: tl.tensor, head: tl.tensor, ks: tl.tensor, K: tl.constexpr, BY_CHANNEL: tl.constexpr
) -> tl.tensor:
    """A head's one, or that of each of its channels `ks`."""
    dt = tl.load(dt_ptr + head * K + ks, ks < K, 0.0) if BY_CHANNEL else tl.load(dt_ptr + head)
    return dt.to(tl.float32)


@triton.jit
def activated(gates: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    return gates * tl.sigmoid(gates) if GATE == "silu" else tl.sigmoid(gates)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Slowly decaying heads have a tiny dt, which log(1 + x) would round away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def _convolved(
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    conv_ptr: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    w0, w1, w2 = load_three(conv_ptr, inside, STRIDE)
    y = x0 * w0 + x1 * w1 + x2 * w2 + x3 * tl.load(conv_ptr + 3 * STRIDE, inside, 0.0)
    return y * tl.sigmoid(y)


@triton.jit
def load_three(
    at_ptr: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    first, second = tl.load(at_ptr, inside, 0.0), tl.load(at_ptr + STRIDE, inside, 0.0)
    return first, second, tl.load(at_ptr + 2 * STRIDE, inside, 0.0)


@triton.jit
def store_three(
    at_ptr: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    tl.store(at_ptr, first, inside)
    tl.store(at_ptr + STRIDE, second, inside)
    tl.store(at_ptr + 2 * STRIDE, third, inside)
