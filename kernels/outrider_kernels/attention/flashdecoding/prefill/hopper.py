"""The prefill kernel for Hopper, in Triton's Gluon dialect. It follows FlashAttention-3.

One program stays on each SM. Its producer warp group copies pages into ring buffers in shared
memory. Each consumer warp group has 64 query rows, and computes one tile's softmax while the tensor
cores multiply the previous tile's weights by its values. Triton's interpreter cannot run it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from outrider_kernels.attention.flashdecoding.prefill.tasks import read_task, split_keys
from outrider_kernels.attention.flashdecoding.tiles import first_visible, scale_scores

_ROWS = gl.constexpr(64)  # of one consumer
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed


@gluon.jit(do_not_specialize=["rows_ptr", "query_starts_ptr", "table_stride"])
def attend_prefill_hopper(
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sinks_ptr: tl.tensor | None,
    plan_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    G: gl.constexpr,
    BLOCK_V: gl.constexpr,
    Q_STAGES: gl.constexpr,
    KV_STAGES: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """A task is run for each KV head, and for each `BLOCK_V` of the values' columns."""
    CONSUMERS: gl.constexpr = G.BLOCK_M // _ROWS
    dtype: gl.constexpr = queries_ptr.dtype.element_ty
    rings = (
        _new_ring(dtype, Q_STAGES * CONSUMERS, _ROWS, G.BLOCK_DIM, 1),
        _new_ring(dtype, KV_STAGES, G.BLOCK_N, G.BLOCK_DIM, CONSUMERS),
        _new_ring(dtype, KV_STAGES, G.BLOCK_N, BLOCK_V, CONSUMERS),
    )
    turns = _new_barriers(CONSUMERS, 1)
    plan = (plan_ptr, query_starts_ptr, rows_ptr, computed_ptr)
    inputs = (queries_ptr, query_stride, keys_ptr, values_ptr, page_table_ptr, table_stride)
    outputs = (out_ptr, partials_ptr, lse_ptr)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (rings, turns, plan, outputs, sinks_ptr, 0, G, BLOCK_V, TURNS)),
                (_consume, (rings, turns, plan, outputs, sinks_ptr, 1, G, BLOCK_V, TURNS)),
                (_produce, (rings, plan, inputs, G, BLOCK_V)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (rings, turns, plan, outputs, sinks_ptr, 0, G, BLOCK_V, TURNS)),
                (_consume, (rings, turns, plan, outputs, sinks_ptr, 1, G, BLOCK_V, TURNS)),
                (_consume, (rings, turns, plan, outputs, sinks_ptr, 2, G, BLOCK_V, TURNS)),
                (_produce, (rings, plan, inputs, G, BLOCK_V)),
            ],
            [4, 4, 4],
            [160, 160, 32],
        )


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _new_ring(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    READERS: gl.constexpr,
) -> tl.tuple:
    tiles = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, COLUMNS], _TILE_LAYOUT)
    return tiles, _new_barriers(SLOTS, 128), _new_barriers(SLOTS, READERS)


@gluon.jit
def _fill(ring: tl.tuple, count: tl.tensor, pointers: tl.tensor, mask: tl.tensor) -> None:
    """Start copying the ring's next tile, once its slot is free. Zeros go where `mask` is false."""
    tiles, full, free = ring
    slot, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(free.index(slot), lap & 1 ^ 1)
    _async_load(tiles.index(slot), pointers, mask, ".cg")
    async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon.jit
def _acquire(ring: tl.tuple, count: tl.tensor) -> gl.shared_memory_descriptor:
    tiles, full, _ = ring
    slot, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return tiles.index(slot)


@gluon.jit
def _release(ring: tl.tuple, count: tl.tensor) -> None:
    tiles, _, free = ring
    mbarrier.arrive(free.index(count % tiles.shape[0]))


@gluon.jit
def _run_index(turn: tl.tensor) -> tl.tensor:
    """Runs are dealt out back and forth, so that long and short ones pair up."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _run_count(plan: tl.tuple, G: gl.constexpr, BLOCK_V: gl.constexpr) -> tl.tensor:
    runs = gl.load(plan[0]) * (G.KV_HEADS * G.BLOCK_DIM // BLOCK_V)
    whole_turns = runs // gl.num_programs(0)
    return whole_turns + (_run_index(whole_turns) < runs).to(gl.int32)


@gluon.jit
def _read_run(
    plan: tl.tuple, turn: tl.tensor, G: gl.constexpr, BLOCK_V: gl.constexpr
) -> tuple[tuple[tl.tensor, ...], ...]:
    """The program's run: its queries, its keys, and its place among the splits."""
    plan_ptr, query_starts_ptr, rows_ptr, computed_ptr = plan
    PARTS: gl.constexpr = G.BLOCK_DIM // BLOCK_V
    run = _run_index(turn)
    sequence, first_q_row, split, splits, partial, query_start, query_count = read_task(
        plan_ptr, query_starts_ptr, run // (G.KV_HEADS * PARTS)
    )
    row = gl.load(rows_ptr + sequence)
    computed = gl.load(computed_ptr + row).to(gl.int32)
    first = first_visible(computed + first_q_row // G.GROUP, G.WINDOW, G.CHUNKED)
    end = computed + gl.minimum((first_q_row + G.BLOCK_M - 1) // G.GROUP + 1, query_count)
    first, end = split_keys(first, end, split, splits, G.BLOCK_N)
    tile_count = gl.maximum((end - first + G.BLOCK_N - 1) // G.BLOCK_N, 1)
    return (
        (run // PARTS % G.KV_HEADS, first_q_row, query_start, query_count, computed),
        (row, first, end, tile_count, run % PARTS * BLOCK_V),
        (split, splits, partial),
    )


@gluon.jit
def _produce(
    rings: tl.tuple, plan: tl.tuple, inputs: tl.tuple, G: gl.constexpr, BLOCK_V: gl.constexpr
) -> None:
    q_ring, k_ring, v_ring = rings
    queries_ptr, query_stride, keys_ptr, values_ptr, page_table_ptr, table_stride = inputs
    CONSUMERS: gl.constexpr = G.BLOCK_M // _ROWS
    done = 0  # tiles of keys
    for turn in range(_run_count(plan, G, BLOCK_V)):
        of_queries, of_keys, _ = _read_run(plan, turn, G, BLOCK_V)
        kv_head, first_q_row, query_start, query_count, _computed = of_queries
        row, first, end, tile_count, first_column = of_keys
        pages_ptr = page_table_ptr + row * table_stride
        k_ptr = keys_ptr + kv_head * G.HEAD_DIM
        v_ptr = values_ptr + kv_head * G.HEAD_DIM + first_column

        _fill_from_pages(k_ring, done, k_ptr, pages_ptr, first, end, G)
        dims = gl.arange(0, G.BLOCK_DIM, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        for consumer in range(CONSUMERS):
            q_rows = gl.arange(0, _ROWS, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
            q_rows += first_q_row + consumer * _ROWS
            tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
            pointers = queries_ptr + (query_start + tokens) * query_stride + heads * G.HEAD_DIM
            inside = (tokens < query_count) & (dims < G.HEAD_DIM)
            _fill(q_ring, turn * CONSUMERS + consumer, pointers + dims, inside)
        # Keys go one tile ahead of values, as the consumers want them.
        for tile in range(tile_count):
            start = first + tile * G.BLOCK_N
            if tile + 1 < tile_count:
                _fill_from_pages(k_ring, done + 1, k_ptr, pages_ptr, start + G.BLOCK_N, end, G)
            _fill_from_pages(v_ring, done, v_ptr, pages_ptr, start, end, G)
            done += 1


@gluon.jit
def _fill_from_pages(
    ring: tl.tuple,
    count: tl.tensor,
    head_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    G: gl.constexpr,
) -> None:
    positions = start + gl.arange(0, G.BLOCK_N, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
    dims = gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    written, unsigned = positions < end, positions.to(gl.uint32)
    pages = gl.load(pages_ptr + unsigned // G.PAGE_TOKENS, written, 0).to(gl.uint32)
    slots = (pages * G.PAGE_TOKENS + unsigned % G.PAGE_TOKENS).to(gl.int64)
    pointers = head_ptr + slots * (G.KV_HEADS * G.HEAD_DIM) + dims
    _fill(ring, count, pointers, written & (dims < G.HEAD_DIM))


@gluon.jit
def _consume(
    rings: tl.tuple,
    turns: gl.shared_memory_descriptor,
    plan: tl.tuple,
    outputs: tl.tuple,
    sinks_ptr: tl.tensor | None,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
    BLOCK_V: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    q_ring, k_ring, v_ring = rings
    CONSUMERS: gl.constexpr = G.BLOCK_M // _ROWS
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, G.BLOCK_N, 16])
    VALUES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_V, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, VALUES, 2)
    dtype: gl.constexpr = q_ring[0].dtype
    no_scores = gl.full([_ROWS, G.BLOCK_N], 0, gl.float32, SCORES)
    done = 0  # tiles of keys
    for turn in range(_run_count(plan, G, BLOCK_V)):
        of_queries, of_keys, of_splits = _read_run(plan, turn, G, BLOCK_V)
        kv_head, first_q_row, _start, _count, computed = of_queries
        _row, first, end, tile_count, first_column = of_keys
        first_q_row += CONSUMER * _ROWS
        q_rows = first_q_row + gl.arange(0, _ROWS, gl.SliceLayout(1, SCORES))
        m_i = gl.full([_ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        l_i = gl.zeros_like(m_i)
        if sinks_ptr is not None:
            sinks = gl.load(sinks_ptr + kv_head * G.GROUP + q_rows % G.GROUP) * 1.4426950408889634
            m_i = gl.where(of_splits[0] == 0, gl.maximum(sinks, m_i), m_i)
            l_i += (of_splits[0] == 0).to(gl.float32)
        limits = (first_q_row, computed, end)

        queries = _acquire(q_ring, turn * CONSUMERS + CONSUMER)
        keys = _acquire(k_ring, done).permute((1, 0))
        if TURNS:
            mbarrier.wait(turns.index(CONSUMER), done & 1 ^ (CONSUMER == 0))
        pending = warpgroup_mma(queries, keys, no_scores, use_acc=False, is_async=True)
        if TURNS:
            mbarrier.arrive(turns.index((CONSUMER + 1) % CONSUMERS))
        products = warpgroup_mma_wait(0, deps=[pending])
        _release(k_ring, done)
        exps, rescale, m_i, l_i = _softmax(products, m_i, l_i, first, limits, G)
        packed = _pack(exps.to(dtype))
        acc = gl.zeros([_ROWS, BLOCK_V], gl.float32, VALUES)
        for tile in range(1, tile_count):
            weights = _unpack(packed, dtype, WEIGHTS)
            keys = _acquire(k_ring, done + 1).permute((1, 0))
            values = _acquire(v_ring, done)
            if TURNS:
                mbarrier.wait(turns.index(CONSUMER), done & 1 ^ (CONSUMER != 0))
            pending = warpgroup_mma(queries, keys, no_scores, use_acc=False, is_async=True)
            pending_acc = warpgroup_mma(weights, values, acc, is_async=True)
            if TURNS:
                mbarrier.arrive(turns.index((CONSUMER + 1) % CONSUMERS))
            products = warpgroup_mma_wait(1, deps=[pending])
            _release(k_ring, done + 1)
            exps, rescale, m_i, l_i = _softmax(
                products, m_i, l_i, first + tile * G.BLOCK_N, limits, G
            )
            _acquire(v_ring, done)  # its branch keeps ptxas from moving the wait above the softmax
            acc, weights = warpgroup_mma_wait(0, deps=[pending_acc, weights])
            _release(v_ring, done)
            packed = _pack(exps.to(dtype))
            acc *= gl.convert_layout(rescale, gl.SliceLayout(1, VALUES))[:, None]
            done += 1
        _release(q_ring, turn * CONSUMERS + CONSUMER)
        acc = warpgroup_mma(_unpack(packed, dtype, WEIGHTS), _acquire(v_ring, done), acc)
        _release(v_ring, done)
        done += 1
        _store(outputs, acc, m_i, l_i, of_queries, of_splits, first_column, CONSUMER, G)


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
    max_position = computed + (first_q_row + _ROWS - 1) // G.GROUP
    is_cut = start + G.BLOCK_N > gl.minimum(min_position + 1, end)
    if is_cut | (start < first_visible(max_position, G.WINDOW, G.CHUNKED)):
        q_rows = first_q_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        positions = computed + q_rows // G.GROUP
        offsets = gl.arange(0, G.BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]
        # Two of their bits depend on the thread. The others are constants, and need no registers.
        origin, offsets = start + (offsets & 6), offsets & -7
        visible = offsets <= gl.minimum(positions, end - 1) - origin
        if G.WINDOW > 0:
            visible &= offsets >= first_visible(positions, G.WINDOW, G.CHUNKED) - origin
        products = gl.where(visible, products, float("-inf"))
    m_new = gl.maximum(m_i, gl.max(products, 1) * SCALE)
    exps, rescale = gl.exp2(products * SCALE - m_new[:, None]), gl.exp2(m_i - m_new)
    return exps, rescale, m_new, l_i * rescale + gl.sum(exps, 1)


@gluon.jit
def _store(
    outputs: tl.tuple,
    acc: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    of_queries: tl.tuple,
    of_splits: tl.tuple,
    first_column: tl.tensor,
    CONSUMER: gl.constexpr,
    G: gl.constexpr,
) -> None:
    out_ptr, partials_ptr, lse_ptr = outputs
    kv_head, first_q_row, query_start, query_count, _computed = of_queries
    _split, splits, partial = of_splits
    LAYOUT: gl.constexpr = acc.type.layout
    l_i = gl.maximum(l_i, 1e-30)  # a row may see none of a split
    acc *= gl.convert_layout(1 / l_i, gl.SliceLayout(1, LAYOUT))[:, None]
    if splits == 1:
        STORED: gl.constexpr = _store_layout(acc.shape[1])
        result = gl.convert_layout(acc.to(out_ptr.dtype.element_ty), STORED)
        q_rows = gl.arange(0, _ROWS, gl.SliceLayout(1, STORED))
        q_rows += first_q_row + CONSUMER * _ROWS
        tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
        out_rows = (query_start + tokens) * (G.KV_HEADS * G.GROUP) + heads
        _store_rows(out_ptr, out_rows, tokens < query_count, first_column, result, G.HEAD_DIM)
    else:
        rows = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
        rows += (partial * G.KV_HEADS + kv_head) * G.BLOCK_M + CONSUMER * _ROWS
        _store_rows(partials_ptr, rows, rows >= 0, first_column, acc, G.HEAD_DIM)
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
