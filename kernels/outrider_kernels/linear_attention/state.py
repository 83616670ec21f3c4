"""How Triton kernels read a head's state, whose last few updates may still be in its log.

Decoding is limited by memory traffic, so it writes the matrix only where `PERIOD` divides the
position. That includes each page's first token, which may have to fill a new slot anyway. In
between it logs the rank-1 updates. The true matrix, in a checkpoint too, is

    scales[-1] * matrix + sum(scales[i] * outer(keys[i], deltas[i]) for i in range(log_length))

A scale of 0 marks an entry that is absent, and may hold NaN. The log has the scales, then each
entry's key and delta. With a decay for each channel, a log is always clear and has no entries.
"""

import triton
import triton.language as tl

from outrider_kernels.linear_attention.reference import LOG_HEADER_FLOATS, LOG_PERIOD

PERIOD = tl.constexpr(LOG_PERIOD)
_HEADER = tl.constexpr(LOG_HEADER_FLOATS)


@triton.jit
def below(indices: tl.tensor, END: tl.constexpr, condition: tl.tensor) -> tl.tensor:
    """`(indices < END) & condition`, which Triton's interpreter refuses for a scalar condition."""
    return (indices < END) & (tl.zeros_like(indices) < condition.to(tl.int32))


@triton.jit
def log_length(computed: tl.tensor) -> tl.tensor:
    return (tl.maximum(computed - 1, 0) % PERIOD).to(tl.int32)


@triton.jit
def log_scales(head_ptr: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return head_ptr + (K * V + 3 * (2 * K + V))


@triton.jit
def log_entry(head_ptr: tl.tensor, index: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return log_scales(head_ptr, K, V) + _HEADER + index * (K + V)


@triton.jit
def load_matrix(
    head_ptr: tl.tensor,
    ks: tl.tensor,
    vs: tl.tensor,
    computed: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Rows `ks` and columns `vs` of the true matrix after `computed` tokens; 0 outside it."""
    logged = log_length(computed)
    inside = below(ks, K, computed > 0)[:, None] & (vs < V)[None, :]
    matrix = tl.load(head_ptr + ks[:, None] * V + vs[None, :], inside, 0.0)
    scales_ptr = log_scales(head_ptr, K, V)
    matrix *= tl.load(scales_ptr + PERIOD - 1, logged > 0, 1.0)
    for index in range(logged):
        scale, entry_ptr = tl.load(scales_ptr + index), log_entry(head_ptr, index, K, V)
        key = tl.load(entry_ptr + ks, below(ks, K, scale != 0), 0.0)
        delta = tl.load(entry_ptr + K + vs, below(vs, V, scale != 0), 0.0)
        matrix += key[:, None] * (delta * scale)[None, :]
    return matrix


@triton.jit
def clear_log(head_ptr: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> None:
    """Goes with every store of the true matrix, after all calls of `load_matrix` on that slot."""
    indices = tl.arange(0, PERIOD)
    tl.store(log_scales(head_ptr, K, V) + indices, (indices == PERIOD - 1).to(tl.float32))


@triton.jit
def fits_in_log(computed: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether decoding `count` more tokens would not write the matrix."""
    return (computed > 0) & (log_length(computed) + count < PERIOD)


@triton.jit
def rescale_log(
    scales_ptr: tl.tensor,
    log_decays_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    computed: tl.tensor,
    count: tl.tensor,
) -> None:
    """Updates the scales for `count` more entries, from the logarithms of their tokens' decays."""
    indices, logged = tl.arange(0, PERIOD), log_length(computed)
    log_decays = tl.load(log_decays_ptr + indices * STRIDE, indices < count, 0.0)
    is_later = (logged + indices[None, :] > indices[:, None]) | (indices[:, None] == PERIOD - 1)
    is_old = (indices < logged) | (indices + tl.minimum(logged, 1) == PERIOD)
    scales = tl.load(scales_ptr + indices, is_old, 1.0)
    scales *= tl.exp(tl.sum(tl.where(is_later, log_decays[None, :], 0.0), 1))
    tl.debug_barrier()  # other threads may still read the scales
    is_used = (indices < logged + count) | (indices == PERIOD - 1)
    tl.store(scales_ptr + indices, tl.where(is_used, scales, 0.0))


@triton.jit
def prefetch_head(
    head_ptr: tl.tensor, logged: tl.tensor, wanted: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> None:
    """Up to the end of its log."""
    prefetch(head_ptr, log_entry(head_ptr, logged, K, V), wanted)


@triton.jit
def prefetch(start_ptr: tl.tensor, end_ptr: tl.tensor, wanted: tl.tensor) -> None:
    """Into L2. Needs Hopper, and both ends aligned to 16 bytes."""
    start, end = start_ptr.to(tl.int64), end_ptr.to(tl.int64)
    tl.inline_asm_elementwise(
        "{.reg .pred p; mov.u32 $0, %tid.x; setp.lt.u32 p, $0, $3;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=&r,l,r,r", [start, (end - start).to(tl.int32), wanted.to(tl.int32)], tl.int32,
        is_pure=False, pack=1,
    )  # fmt: skip
