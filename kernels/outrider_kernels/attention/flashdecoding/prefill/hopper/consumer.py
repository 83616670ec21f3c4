"""A consumer warp group: the online softmax of 64 query rows.

It computes one tile's softmax while the tensor cores multiply the previous tile's weights by its
values. Consumers take turns to start their products, so that these overlap the others' softmax too.
"""

import math

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from outrider_kernels.attention.flashdecoding.prefill.hopper.rings import acquire, release
from outrider_kernels.attention.flashdecoding.prefill.hopper.runs import (
    CONSUMER_ROWS,
    read_run,
    run_count,
)
from outrider_kernels.attention.flashdecoding.segments import fold, normalized
from outrider_kernels.attention.flashdecoding.tiles import (
    first_visible,
    invariant_softmax,
    scale_scores,
)

_LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.jit
def consume(
    rings: tl.tuple,
    turns: gl.shared_memory_descriptor,
    plan: tl.tuple,
    outputs: tl.tuple,
    sinks_ptr: tl.tensor | None,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """`turns` has a barrier for each consumer, at which the one before it arrives once a tile."""
    q_ring, k_ring, v_ring = rings
    CONSUMERS: gl.constexpr = G.BLOCK_M // CONSUMER_ROWS
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.BLOCK_N, 16])
    VALUES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.BLOCK_V, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, VALUES, 2)
    dtype: gl.constexpr = q_ring[0].dtype
    no_scores = gl.full([CONSUMER_ROWS, G.BLOCK_N], 0, gl.float32, SCORES)
    done = 0  # tiles of keys
    for index in range(run_count(plan, G)):
        of_queries, of_keys, of_splits = read_run(plan, index, G)
        kv_head, first_q_row, _start, _count, computed = of_queries
        _row, first, end, tile_count, first_column = of_keys
        first_q_row += CONSUMER * CONSUMER_ROWS
        q_rows = first_q_row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, SCORES))
        m_i = gl.full([CONSUMER_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        l_i = gl.zeros_like(m_i)
        if sinks_ptr is not None:
            sinks = gl.load(sinks_ptr + kv_head * G.GROUP + q_rows % G.GROUP) * _LOG2_E
            m_i = gl.where(of_splits[0] == 0, gl.maximum(sinks, m_i), m_i)
            l_i += (of_splits[0] == 0).to(gl.float32)
        if G.SEGMENT:
            total = _state(m_i, l_i, gl.full([CONSUMER_ROWS, G.BLOCK_V], 0, gl.float32, VALUES))
            m_i, l_i = gl.full_like(m_i, -1e30), gl.zeros_like(l_i)
        limits = (first_q_row, computed, end)

        queries = acquire(q_ring, index * CONSUMERS + CONSUMER)
        keys = acquire(k_ring, done).permute((1, 0))
        if TURNS:
            mbarrier.wait(turns.index(CONSUMER), done & 1 ^ (CONSUMER == 0))
        pending = warpgroup_mma(queries, keys, no_scores, use_acc=False, is_async=True)
        if TURNS:
            mbarrier.arrive(turns.index((CONSUMER + 1) % CONSUMERS))
        products = warpgroup_mma_wait(0, deps=[pending])
        release(k_ring, done)
        exps, rescale, m_i, l_i = _softmax(products, m_i, l_i, first, limits, G)
        packed = _pack(exps.to(dtype))
        acc = gl.full([CONSUMER_ROWS, G.BLOCK_V], 0, gl.float32, VALUES)
        for tile in range(1, tile_count):
            weights = _unpack(packed, dtype, WEIGHTS)
            keys = acquire(k_ring, done + 1).permute((1, 0))
            values = acquire(v_ring, done)
            if TURNS:
                mbarrier.wait(turns.index(CONSUMER), done & 1 ^ (CONSUMER != 0))
            pending = warpgroup_mma(queries, keys, no_scores, use_acc=False, is_async=True)
            pending_acc = warpgroup_mma(weights, values, acc, is_async=True)
            if TURNS:
                mbarrier.arrive(turns.index((CONSUMER + 1) % CONSUMERS))
            products = warpgroup_mma_wait(1, deps=[pending])
            release(k_ring, done + 1)
            start = first + tile * G.BLOCK_N
            if G.SEGMENT:
                is_new, m_done, l_done = start % G.SEGMENT == 0, m_i, l_i
                m_i, l_i = gl.where(is_new, -1e30, m_i), gl.where(is_new, 0.0, l_i)
            exps, rescale, m_i, l_i = _softmax(products, m_i, l_i, start, limits, G)
            acquire(v_ring, done)  # its branch keeps ptxas from moving the wait above the softmax
            acc, weights = warpgroup_mma_wait(0, deps=[pending_acc, weights])
            release(v_ring, done)
            packed = _pack(exps.to(dtype))
            if G.SEGMENT:  # noqa: SIM102 (only this test is made at compile time)
                if is_new:  # only now does `acc` have all of the segment that has ended
                    total = fold(total, _state(m_done, l_done, acc))
                    rescale = gl.zeros_like(rescale)
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, VALUES))[:, None]
            done += 1
        release(q_ring, index * CONSUMERS + CONSUMER)
        acc = warpgroup_mma(_unpack(packed, dtype, WEIGHTS), acquire(v_ring, done), acc)
        release(v_ring, done)
        done += 1
        if G.SEGMENT:
            total = fold(total, _state(m_i, l_i, acc))
            _store(outputs, total, of_queries, of_splits, first_column, CONSUMER, G)
        else:
            _store(outputs, (m_i, l_i, acc), of_queries, of_splits, first_column, CONSUMER, G)


@gluon.jit
def _state(m_i: tl.tensor, l_i: tl.tensor, acc: tl.tensor) -> tuple[tl.tensor, ...]:
    """All three in the layout of `acc`."""
    ROWS: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return gl.convert_layout(m_i, ROWS), gl.convert_layout(l_i, ROWS), acc


@gluon.jit
def _pack(weights: tl.tensor) -> tl.tensor:
    """Each pair as one integer and a zero. Carried round a loop, 16-bit values are split up."""
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $2; mov.b32 $1, 0;", "=r,=r,r", [weights], gl.int32, True, 2
    )


@gluon.jit
def _unpack(packed: tl.tensor, dtype: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tensor:
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype.value, True, 2)
    return gl.convert_layout(weights, LAYOUT, assert_trivial=True)


@gluon.jit
def _softmax(
    products: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    start: tl.tensor,
    limits: tl.tuple,
    G: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax: its weights, the factor for earlier ones, `m_i` and `l_i`."""
    first_q_row, computed, end = limits
    LAYOUT: gl.constexpr = products.type.layout
    SCALE: gl.constexpr = 1.0 if G.CAP_LOG2 > 0 else G.SCALE_LOG2
    if G.CAP_LOG2 > 0:
        products = scale_scores(products, G.SCALE_LOG2, G.CAP_LOG2)
    # Only tiles at the ends need a mask.
    min_position = computed + first_q_row // G.GROUP
    max_position = computed + (first_q_row + CONSUMER_ROWS - 1) // G.GROUP
    is_cut = start + G.BLOCK_N > gl.minimum(min_position + 1, end)
    if is_cut | (start < first_visible(max_position, G.WINDOW, G.CHUNKED)):
        q_rows = first_q_row + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        positions = computed + q_rows // G.GROUP
        offsets = gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]
        # Two of their bits depend on the thread. The others are constants, and need no registers.
        origin, offsets = start + (offsets & 6), offsets & -7
        visible = offsets <= gl.minimum(positions, end - 1) - origin
        if G.WINDOW > 0:
            visible &= offsets >= first_visible(positions, G.WINDOW, G.CHUNKED) - origin
        products = gl.where(visible, products, float("-inf"))
    if G.INVARIANT:
        exps, rescale, m_new, l_i = invariant_softmax(products, m_i, l_i, SCALE)
    else:
        m_new = gl.maximum(m_i, gl.max(products, 1) * SCALE)
        exps, rescale = gl.exp2(products * SCALE - m_new[:, None]), gl.exp2(m_i - m_new)
        l_i = l_i * rescale + gl.sum(exps, 1)
    return exps, rescale, m_new, l_i


@gluon.jit
def _store(
    outputs: tl.tuple,
    state: tl.tuple,
    of_queries: tl.tuple,
    of_splits: tl.tuple,
    first_column: tl.tensor,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> None:
    out_ptr, partials_ptr, lse_ptr = outputs
    kv_head, first_q_row, query_start, query_count, _computed = of_queries
    _split, splits, partial = of_splits
    m_i, l_i, acc = state
    LAYOUT: gl.constexpr = acc.type.layout
    if not G.SEGMENT:
        l_i = gl.maximum(l_i, 1e-30)  # a row may see none of a split
        acc *= gl.convert_layout(1 / l_i, gl.SliceLayout(1, LAYOUT))[:, None]
    if splits == 1:
        if G.SEGMENT:
            acc = normalized(state)
        STORED: gl.constexpr = _store_layout(acc.shape[1])
        result = gl.convert_layout(acc.to(out_ptr.dtype.element_ty), STORED)
        q_rows = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, STORED))
        q_rows += first_q_row + CONSUMER * CONSUMER_ROWS
        tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
        out_rows = (query_start + tokens) * (G.KV_HEADS * G.GROUP) + heads
        _store_rows(out_ptr, out_rows, tokens < query_count, first_column, result, G.VALUE_DIM)
    else:
        rows = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))
        rows += (partial * G.KV_HEADS + kv_head) * G.BLOCK_M + CONSUMER * CONSUMER_ROWS
        _store_rows(partials_ptr, rows, rows >= 0, first_column, acc, G.VALUE_DIM)
        if G.SEGMENT:
            gl.store(lse_ptr + 2 * rows, m_i)
            gl.store(lse_ptr + 2 * rows + 1, l_i)
        else:
            lse = gl.convert_layout(m_i + gl.log2(l_i), gl.SliceLayout(1, LAYOUT))
            gl.store(lse_ptr + rows, lse)


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """One shuffle away from an accumulator's layout, and a warp stores whole 32-byte sectors."""
    repeats = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    registers, lanes = [[0, 1], [0, 2], [8, 0], *repeats], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _store_rows(
    matrix_ptr: tl.tensor,
    rows: tl.tensor,
    used: tl.tensor,
    first_column: tl.tensor,
    tile: tl.tensor,
    HEAD_DIM: gl.constexpr,
) -> None:
    dims = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    inside = used[:, None]
    if HEAD_DIM % tile.shape[1] != 0:
        inside &= dims < HEAD_DIM - first_column
    gl.store(matrix_ptr + first_column + rows[:, None] * HEAD_DIM + dims, tile, inside)
