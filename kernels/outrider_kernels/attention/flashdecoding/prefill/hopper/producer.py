"""The producer warp group: copies queries, and pages of keys and values, into their rings."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from outrider_kernels.attention.flashdecoding.prefill.hopper.rings import (
    fill,
)
from outrider_kernels.attention.flashdecoding.prefill.hopper.runs import (
    CONSUMER_ROWS,
    read_run,
    run_count,
)
from outrider_kernels.attention.flashdecoding.tiles import first_visible

_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def produce(rings: tl.tuple, plan: tl.tuple, inputs: tl.tuple, G: gl.constexpr) -> None:
    q_ring, k_ring, v_ring = rings
    queries_ptr, query_stride, keys_ptr, values_ptr, page_table_ptr, table_stride = inputs
    CONSUMERS: gl.constexpr = G.BLOCK_M // CONSUMER_ROWS
    done = 0  # tiles of keys
    for index in range(run_count(plan, G)):
        of_queries, of_keys, _ = read_run(plan, index, G)
        kv_head, first_q_row, query_start, query_count, computed = of_queries
        row, first, end, tile_count, first_column = of_keys
        pages_ptr = page_table_ptr + row * table_stride
        k_ptr = keys_ptr + kv_head * G.HEAD_DIM
        v_ptr = values_ptr + kv_head * G.VALUE_DIM + first_column
        seen = (first_visible(computed + first_q_row // G.GROUP, G.WINDOW, G.CHUNKED), end)

        _fill_from_pages(k_ring, done, k_ptr, pages_ptr, first, seen, G.HEAD_DIM, G)
        dims = gl.arange(0, G.BLOCK_DIM, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        for consumer in range(CONSUMERS):
            q_rows = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
            q_rows += first_q_row + consumer * CONSUMER_ROWS
            tokens, heads = q_rows // G.GROUP, kv_head * G.GROUP + q_rows % G.GROUP
            pointers = queries_ptr + (query_start + tokens) * query_stride + heads * G.HEAD_DIM
            inside = (tokens < query_count) & (dims < G.HEAD_DIM)
            fill(q_ring, index * CONSUMERS + consumer, pointers + dims, inside)
        # Keys go one tile ahead of values, as the consumers want them.
        for tile in range(tile_count):
            start = first + tile * G.BLOCK_N
            if tile + 1 < tile_count:
                following = start + G.BLOCK_N
                _fill_from_pages(k_ring, done + 1, k_ptr, pages_ptr, following, seen, G.HEAD_DIM, G)
            _fill_from_pages(v_ring, done, v_ptr, pages_ptr, start, seen, G.VALUE_DIM, G)
            done += 1


@gluon.jit
def _fill_from_pages(
    ring: tl.tuple,
    count: tl.tensor,
    head_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    start: tl.tensor,
    seen: tl.tuple,
    HEAD_DIM: gl.constexpr,
    G: gl.constexpr,
) -> None:
    positions = start + gl.arange(0, G.BLOCK_N, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
    dims = gl.arange(0, ring[0].shape[2], gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    written, unsigned = positions < seen[1], positions.to(gl.uint32)
    if G.SEGMENT > 0 and G.WINDOW > 0:  # only then may a tile start before the window
        written &= positions >= seen[0]
    pages = gl.load(pages_ptr + unsigned // G.PAGE_TOKENS, written, 0).to(gl.uint32)
    slots = (pages * G.PAGE_TOKENS + unsigned % G.PAGE_TOKENS).to(gl.int64)
    pointers = head_ptr + slots * (G.KV_HEADS * HEAD_DIM) + dims
    fill(ring, count, pointers, written & (dims < HEAD_DIM))
