"""The order of sums in batch-invariant attention, which all its kernels keep to the bit.

A sequence's keys are cut at fixed positions into segments, and those into tiles of the same size in
every kernel. Each segment has an online softmax of its own, from no keys. Its state (`m_i`, `l_i`,
`acc`) is then folded into a total, from the first segment to the last. A sink comes before all.

So any program may compute any segment. The one that has the leading segments folds them as it goes,
and the others store each state as a partial, which is folded later. A tile or a segment of which a
row sees nothing changes no bit, so it does not matter which rows share a program.
"""

import triton
import triton.language as tl

SEGMENT_KEYS = 512


@triton.jit
def fold(total: tl.tuple, state: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The multiply-adds are spelled out, since the compiler could fuse either product."""
    m_i = tl.maximum(total[0], state[0])
    old, new = tl.exp2(total[0] - m_i), tl.exp2(state[0] - m_i)
    l_i = tl.fma(state[1], new, total[1] * old)
    return m_i, l_i, tl.fma(state[2], new[:, None], total[2] * old[:, None])


@triton.jit
def normalized(total: tl.tuple) -> tl.tensor:
    return total[2] * (1 / tl.maximum(total[1], 1e-30))[:, None]


@triton.jit
def first_trailing(
    first: tl.tensor, end: tl.tensor, trailing: tl.tensor, SEGMENT: tl.constexpr
) -> tl.tensor:
    """Where the last `trailing` segments of [first, end) start. The first is never among them."""
    return tl.maximum((end + SEGMENT - 1) // SEGMENT - trailing, first // SEGMENT + 1) * SEGMENT


@triton.jit
def store_state(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    at: tl.tensor,
    used: tl.tensor,
    state: tl.tuple,
    HEAD_DIM: tl.constexpr,
    first_column: tl.tensor = 0,
) -> None:
    """As a partial. `at` and `used` are [rows, 1], and `stats_ptr` has `m_i` and `l_i` in pairs."""
    dims = first_column + tl.arange(0, state[2].shape[1])[None, :]
    tl.store(partials_ptr + at * HEAD_DIM + dims, state[2], used & (dims < HEAD_DIM))
    tl.store(stats_ptr + 2 * at, state[0][:, None], used)
    tl.store(stats_ptr + 2 * at + 1, state[1][:, None], used)


@triton.jit
def fold_partials(
    total: tl.tuple,
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    first_at: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    PARTIAL_ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold in `count` adjacent partials. `first_at` and `used` are [rows]."""
    dims = tl.arange(0, total[2].shape[1])[None, :]
    counts = tl.where(used, count, 0)
    for start in range(0, count, AT_ONCE):
        states = ()  # type: tuple[tuple[tl.tensor, ...], ...]
        for step in tl.static_range(AT_ONCE):  # all loads first, so that their latencies overlap
            at, there = first_at + (start + step) * PARTIAL_ROWS, start + step < counts
            m_i = tl.load(stats_ptr + 2 * at, there, -1e30, cache_modifier=".cg")
            l_i = tl.load(stats_ptr + 2 * at + 1, there, 0.0, cache_modifier=".cg")
            inside = there[:, None] & (dims < HEAD_DIM)
            acc_ptr = partials_ptr + at[:, None] * HEAD_DIM + dims
            states += ((m_i, l_i, tl.load(acc_ptr, inside, 0.0, cache_modifier=".cg")),)
        for step in tl.static_range(AT_ONCE):
            total = fold(total, states[step])
    return total[0], total[1], total[2]
