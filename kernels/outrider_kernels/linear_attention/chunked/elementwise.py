"""The chunked delta rule's first and last kernels: the convolution, and the gated output norm."""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.fused import activated
from outrider_kernels.linear_attention.plan import CHUNK, VARYING, chunk_of_program
from outrider_kernels.linear_attention.state import clear_log


@triton.jit(do_not_specialize=VARYING)
def convolve(
    chunks_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    qk_ptr: tl.tensor,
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
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Writes queries and keys of unit length to `qk_ptr`, and values to `out_ptr`."""
    QK_BLOCKS: tl.constexpr = (2 * KEY_HEADS + BLOCK_H - 1) // BLOCK_H
    BLOCKS: tl.constexpr = QK_BLOCKS + (VALUE_HEADS + BLOCK_H - 1) // BLOCK_H
    QK: tl.constexpr = 2 * KEY_HEADS * K
    CHANNELS: tl.constexpr = QK + VALUE_HEADS * V
    sequence, offset, start, count = chunk_of_program(chunks_ptr, starts_ptr)
    block, offset = tl.program_id(0) % BLOCKS, offset + tl.program_id(0) // BLOCKS * BLOCK_T
    if offset >= count:
        return
    resumes = offset < 0
    if offset == 0:
        row = tl.load(rows_ptr + sequence)
        computed = tl.load(computed_ptr + row)
        page = tl.maximum(computed - 1, 0) // PAGE_TOKENS
        cache_ptr += tl.load(page_table_ptr + row * table_stride + page).to(tl.int64) * slot_stride
        resumes = computed > 0
    first, heads = start + offset, block * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    projected_ptr += first * STRIDE
    if block < QK_BLOCKS:
        ks = tl.arange(0, BLOCK_K)[None, :]
        owners = heads % KEY_HEADS * (VALUE_HEADS // KEY_HEADS)
        _convolve_heads(
            projected_ptr, conv_ptr, qk_ptr + first * QK,
            cache_ptr + K * V + (owners * HEAD_STRIDE + heads // KEY_HEADS * K + ks),
            heads * K + ks, (heads < 2 * KEY_HEADS) & (ks < K), offset, count, resumes,
            STRIDE, CHANNELS, QK, 2 * K + V, BLOCK_T, NORMALIZES=True,
        )  # fmt: skip
    else:
        vs = tl.arange(0, BLOCK_V)[None, :]
        heads -= QK_BLOCKS * BLOCK_H
        _convolve_heads(
            projected_ptr + QK, conv_ptr + QK, out_ptr + first * (VALUE_HEADS * V),
            cache_ptr + (K * V + 2 * K) + (heads * HEAD_STRIDE + vs),
            heads * V + vs, (heads < VALUE_HEADS) & (vs < V), offset, count, resumes,
            STRIDE, CHANNELS, VALUE_HEADS * V, 2 * K + V, BLOCK_T, NORMALIZES=False,
        )  # fmt: skip


@triton.jit
def _convolve_heads(
    x_ptr: tl.tensor,
    conv_ptr: tl.tensor,
    to_ptr: tl.tensor,
    state_ptrs: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    resumes: tl.tensor,
    X_STRIDE: tl.constexpr,
    CONV_STRIDE: tl.constexpr,
    TO_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    NORMALIZES: tl.constexpr,
) -> None:
    """A thread walks its channels through the tokens. All its loads come before its stores."""
    x_ptrs = x_ptr + channels
    x0, x1, x2 = _three(x_ptrs - 3 * X_STRIDE, _if(inside, offset > 0), X_STRIDE)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for step in tl.static_range(BLOCK_T):
        inputs += (tl.load(x_ptrs + step * X_STRIDE, _if(inside, offset + step < count), 0.0),)
    w0, w1, w2 = _three(conv_ptr + channels, inside, CONV_STRIDE)
    w3 = tl.load(conv_ptr + 3 * CONV_STRIDE + channels, inside, 0.0)
    if resumes:
        x0, x1, x2 = _three(state_ptrs, inside, STATE_STRIDE)
    for step in tl.static_range(BLOCK_T):
        x3 = inputs[step].to(tl.float32)
        y = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        y *= tl.sigmoid(y)
        if NORMALIZES:
            y *= tl.rsqrt(tl.sum(y * y, 1) + 1e-6)[:, None]
        tl.store(to_ptr + step * TO_STRIDE + channels, y, _if(inside, offset + step < count))
        x0, x1, x2 = x1, x2, x3


@triton.jit
def _if(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition`, which Triton's interpreter refuses for a scalar condition."""
    return mask & (tl.zeros(mask.shape, tl.int32) < condition.to(tl.int32))


@triton.jit
def _three(ptrs: tl.tensor, inside: tl.tensor, STRIDE: tl.constexpr) -> tuple[tl.tensor, ...]:
    return (
        tl.load(ptrs, inside, 0.0).to(tl.float32),
        tl.load(ptrs + STRIDE, inside, 0.0).to(tl.float32),
        tl.load(ptrs + 2 * STRIDE, inside, 0.0).to(tl.float32),
    )


@triton.jit(do_not_specialize=VARYING)
def gated_norm(
    chunks_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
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
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """In place. It also clears the first slot's update log, which the recurrence has now read."""
    tl.static_assert(CHUNK % BLOCK_T == 0)
    sequence, offset, start, count = chunk_of_program(chunks_ptr, starts_ptr)
    head = tl.program_id(0) % VALUE_HEADS
    offset += tl.program_id(0) // VALUE_HEADS * BLOCK_T
    if offset >= count:
        return
    first, steps, vs = (
        start + offset,
        tl.arange(0, BLOCK_T)[:, None],
        tl.arange(0, BLOCK_V)[None, :],
    )
    inside = (offset + steps < count) & (vs < V)
    out_ptrs = out_ptr + (first * VALUE_HEADS + head) * V + (steps * (VALUE_HEADS * V) + vs)
    gates_ptr = projected_ptr + first * STRIDE + (2 * KEY_HEADS * K + (VALUE_HEADS + head) * V)
    y = tl.load(out_ptrs, inside, 0.0).to(tl.float32)
    gates = tl.load(gates_ptr + (steps * STRIDE + vs), inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / V + eps * K)[:, None]  # the queries lacked their 1 / sqrt(K)
    tl.store(out_ptrs, y * tl.load(norm_ptr + vs, vs < V, 0.0) * activated(gates, GATE), inside)
    if offset == 0:
        row = tl.load(rows_ptr + sequence)
        page = tl.load(computed_ptr + row) // PAGE_TOKENS
        slot = tl.load(page_table_ptr + row * table_stride + page).to(tl.int64)
        clear_log(cache_ptr + slot * slot_stride + head * HEAD_STRIDE, K, V)
