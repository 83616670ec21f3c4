"""The decode kernels. `planning` says what their pieces and parts are."""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.planning import KEY_STEP, OPEN_END, PIECE_FIELDS
from outrider_kernels.attention.flashdecoding.tiles import (
    attend_to,
    empty_softmax,
    scores_of,
    window_start,
)
from outrider_kernels.dependent_launch import await_inputs

_KEY_STEP = tl.constexpr(KEY_STEP)
_OPEN_END = tl.constexpr(OPEN_END)
_PIECE_FIELDS = tl.constexpr(PIECE_FIELDS)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def attend_shared(
    queries_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    piece_count_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    members_ptr: tl.tensor,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    INVARIANT: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A fixed number of programs take the pieces in turn, so a step with none costs little."""
    task_count = tl.load(piece_count_ptr) * KV_HEADS
    await_inputs(DEPENDENT)
    for task in range(tl.program_id(0), task_count, tl.num_programs(0)):
        kv_head, piece_ptr = task % KV_HEADS, pieces_ptr + task // KV_HEADS * _PIECE_FIELDS
        crew_ptr, crew_size = members_ptr + 2 * tl.load(piece_ptr), tl.load(piece_ptr + 1)
        first, end = tl.load(piece_ptr + 2), tl.load(piece_ptr + 3)
        row = tl.load(rows_ptr + tl.load(crew_ptr))

        lanes = tl.arange(0, BLOCK_LANES)[:, None]
        used, heads = lanes // GROUP < crew_size, kv_head * GROUP + lanes % GROUP
        tokens = tl.load(crew_ptr + 2 * (lanes // GROUP), used, 0)
        dims = tl.arange(0, BLOCK_DIM)[None, :]
        at = tokens * token_stride + heads * HEAD_DIM + dims
        queries = tl.load(queries_ptr + at, used & (dims < HEAD_DIM), 0.0)
        peak, total, attended = empty_softmax(BLOCK_LANES, BLOCK_DIM)
        peak, total, attended = attend_to(
            queries, peak, total, attended,
            keys_ptr + kv_head * HEAD_DIM, values_ptr + kv_head * HEAD_DIM,
            page_table_ptr + row * table_stride, first, end, end - 1, end, end,
            SCALE_LOG2, CAP_LOG2, WINDOW, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_KEYS, INVARIANT,
        )  # fmt: skip
        parts = tl.load(crew_ptr + 2 * (lanes // GROUP) + 1, used, 0) + tl.load(piece_ptr + 4)
        part_at = parts * (KV_HEADS * GROUP) + heads
        _store_part(parts_ptr, log_totals_ptr, part_at, used, peak, total, attended, HEAD_DIM)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr"])
def attend_own(
    heads_ptr: tl.tensor,
    token_stride: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    eps: tl.tensor,
    CACHED: tl.constexpr,
    QUERIES: tl.constexpr,
    SCALE_LOG2: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    INVARIANT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Unless a lone query's own key and value are `CACHED`, they follow it in `heads_ptr`."""
    LANES: tl.constexpr = QUERIES * GROUP
    kv_head = tl.program_id(0) % KV_HEADS
    piece_ptr = pieces_ptr + tl.program_id(0) // KV_HEADS * _PIECE_FIELDS
    sequence, first, end = tl.load(piece_ptr), tl.load(piece_ptr + 1), tl.load(piece_ptr + 2)
    part, first_part = tl.load(piece_ptr + 3), tl.load(piece_ptr + 4)
    part_count, own_count = tl.load(piece_ptr + 5), tl.load(piece_ptr + 6)
    if part_count == 0:
        await_inputs(DEPENDENT)
        return
    row, token = tl.load(rows_ptr + sequence), sequence * QUERIES
    position = tl.load(computed_ptr + row).to(tl.int32)
    pages_ptr = page_table_ptr + row * table_stride
    page = tl.load(pages_ptr + position // PAGE_TOKENS).to(tl.int64)
    keys_ptr += kv_head * HEAD_DIM
    values_ptr += kv_head * HEAD_DIM
    is_last = end == tl.full([1], _OPEN_END, tl.int32)
    skipped = window_start(position, WINDOW, _KEY_STEP) if WINDOW > 0 else 0
    first += skipped
    end = tl.minimum(end, (position + QUERIES if CACHED else position) - skipped) + skipped
    await_inputs(DEPENDENT)

    heads_ptr += token * token_stride
    lanes, dims = tl.arange(0, BLOCK_LANES)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    heads, last_seen, asking_from = kv_head * GROUP + lanes, end - 1, position
    at = heads * HEAD_DIM
    if QUERIES > 1:
        at = lanes // GROUP * token_stride + (kv_head * GROUP + lanes % GROUP) * HEAD_DIM
        asking_from = position + lanes // GROUP
        last_seen = tl.minimum(asking_from, last_seen)
    queries = _load_heads(
        heads_ptr + at,
        lanes < LANES, cos_sin_ptr, token, query_norm_ptr, eps, HEAD_DIM, BLOCK_DIM,
    )  # fmt: skip
    peak, total, attended = empty_softmax(BLOCK_LANES, BLOCK_DIM)
    if not CACHED:
        # The last piece writes them, and starts its softmax with them instead of reading them back.
        key_ptr = heads_ptr + (KV_HEADS * GROUP + kv_head) * HEAD_DIM + tl.zeros([1, 1], tl.int32)
        key = _load_heads(
            key_ptr, is_last[:, None], cos_sin_ptr, token, key_norm_ptr, eps, HEAD_DIM, BLOCK_DIM
        )
        fresh = is_last[:, None] & (dims < HEAD_DIM)
        value = tl.load(key_ptr + KV_HEADS * HEAD_DIM + dims, fresh, 0.0)
        slot_at = (page * PAGE_TOKENS + position % PAGE_TOKENS) * (KV_HEADS * HEAD_DIM) + dims
        tl.store(keys_ptr + slot_at, key, fresh)
        tl.store(values_ptr + slot_at, value, fresh)
        product = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)
        peak = tl.where(is_last, scores_of(product, SCALE_LOG2, CAP_LOG2), peak)
        total += is_last.to(tl.float32)
        attended += value.to(tl.float32)
    peak, total, attended = attend_to(
        queries, peak, total, attended, keys_ptr, values_ptr, pages_ptr, first, end,
        last_seen, asking_from, position,
        SCALE_LOG2, CAP_LOG2, WINDOW, KV_HEADS, HEAD_DIM, PAGE_TOKENS, BLOCK_KEYS, INVARIANT,
    )  # fmt: skip

    out_ptr += (token * KV_HEADS + kv_head) * GROUP * HEAD_DIM
    if part_count == 1:
        _store_out(out_ptr, attended / total[:, None], QUERIES, KV_HEADS, GROUP, HEAD_DIM)
    else:
        own = (part * KV_HEADS + kv_head) * LANES + lanes
        _store_part(parts_ptr, log_totals_ptr, own, lanes < LANES, peak, total, attended, HEAD_DIM)
        tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
        arrivals_ptr += sequence * KV_HEADS + kv_head
        if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == own_count - 1:
            tl.store(arrivals_ptr, 0)
            first_at = (first_part * KV_HEADS + kv_head) * LANES
            merged = _merge(
                parts_ptr + first_at * HEAD_DIM, log_totals_ptr + first_at, part_count,
                KV_HEADS, LANES, HEAD_DIM, BLOCK_GROUP, BLOCK_DIM,
            )  # fmt: skip
            _store_out(out_ptr, merged, QUERIES, KV_HEADS, GROUP, HEAD_DIM)


@triton.jit
def _load_heads(
    heads_ptr: tl.tensor,
    used: tl.tensor,
    cos_sin_ptr: tl.tensor,
    token: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """[lanes, BLOCK_DIM], normed and rotated where there are pointers for that."""
    HALF: tl.constexpr = HEAD_DIM // 2
    RUN: tl.constexpr = HALF & -HALF  # tells the compiler that it may use wide loads
    line = tl.arange(0, BLOCK_DIM)
    dims, in_head = line[None, :], (line < HEAD_DIM)[None, :]
    partners = tl.max_contiguous(tl.multiple_of((line + HALF) % HEAD_DIM, RUN), RUN)[None, :]
    angles = tl.max_contiguous(tl.multiple_of(line % HALF, RUN), RUN)[None, :]

    heads = tl.load(heads_ptr + dims, used & in_head, 0.0).to(tl.float32)
    scale = 1.0
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(heads * heads, 1)[:, None] / HEAD_DIM + eps)
        heads *= tl.load(norm_ptr + dims, in_head, 0.0).to(tl.float32)
    if cos_sin_ptr is not None:
        others = tl.load(heads_ptr + partners, used & in_head, 0.0).to(tl.float32)
        if norm_ptr is not None:
            others *= tl.load(norm_ptr + partners).to(tl.float32)
        cos = tl.load(cos_sin_ptr + token * HEAD_DIM + angles)
        sin = tl.load(cos_sin_ptr + token * HEAD_DIM + HALF + angles)
        heads = heads * cos + tl.where(dims < HALF, -others, others) * sin
    return (heads * scale).to(heads_ptr.dtype.element_ty)


@triton.jit
def _store_part(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    at: tl.tensor,
    used: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    attended: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, attended.shape[1])[None, :]
    total = tl.maximum(total, 1e-30)  # a piece may lie wholly before a lane's window
    tl.store(parts_ptr + at * HEAD_DIM + dims, attended / total[:, None], used & (dims < HEAD_DIM))
    tl.store(log_totals_ptr + at, (peak + tl.log2(total))[:, None], used)


@triton.jit
def _merge(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    part_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tensor:
    """In the parts' own order, so the result does not depend on which program does it."""
    BLOCK_PARTS: tl.constexpr = max(32 // BLOCK_GROUP, 1)
    lanes, dims = tl.arange(0, BLOCK_GROUP)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    peak, total, merged = empty_softmax(BLOCK_GROUP, BLOCK_DIM)
    for start in range(0, part_count, BLOCK_PARTS):
        parts = start + tl.arange(0, BLOCK_PARTS)[None, :]
        at, used = parts * (KV_HEADS * LANES) + lanes, (parts < part_count) & (lanes < LANES)
        log_totals = tl.load(log_totals_ptr + at, used, float("-inf"), cache_modifier=".cg")
        values = tl.load(
            parts_ptr + at[:, :, None] * HEAD_DIM + dims[None, :, :],
            used[:, :, None] & (dims < HEAD_DIM)[None, :, :],
            0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(log_totals, 1))
        weights, fade = tl.exp2(log_totals - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        merged = merged * fade[:, None] + tl.sum(values * weights[:, :, None], 1)
        peak = new_peak
    return merged / tl.maximum(total, 1e-30)[:, None]  # a lane beyond the last has no part


@triton.jit
def _store_out(
    out_ptr: tl.tensor,
    attended: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    lanes, dims = tl.arange(0, attended.shape[0])[:, None], tl.arange(0, attended.shape[1])[None, :]
    heads = lanes // GROUP * (KV_HEADS * GROUP) + lanes % GROUP
    inside = (lanes < QUERIES * GROUP) & (dims < HEAD_DIM)
    tl.store(out_ptr + heads * HEAD_DIM + dims, attended, inside)
