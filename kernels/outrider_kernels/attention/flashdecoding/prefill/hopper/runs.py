"""A program's share of the work. Its producer and its consumers each work it out alike."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from outrider_kernels.attention.flashdecoding.prefill.tasks import (
    read_task,
    split_keys,
    split_segments,
)
from outrider_kernels.attention.flashdecoding.tiles import first_visible

CONSUMER_ROWS = gl.constexpr(64)  # the query rows of one warp group


@gluon.jit
def _run_index(index: tl.tensor) -> tl.tensor:
    """Runs are dealt out back and forth, so that long and short ones pair up."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return index * programs + gl.where(index % 2 == 0, program, programs - 1 - program)


@gluon.jit
def run_count(plan: tl.tuple, G: gl.constexpr) -> tl.tensor:
    runs = gl.load(plan[0]) * (G.KV_HEADS * G.PARTS)
    whole_rounds = runs // gl.num_programs(0)
    return whole_rounds + (_run_index(whole_rounds) < runs).to(gl.int32)


@gluon.jit
def read_run(
    plan: tl.tuple, index: tl.tensor, G: gl.constexpr
) -> tuple[tuple[tl.tensor, ...], ...]:
    """The program's run: its queries, its keys, and its place among the splits."""
    plan_ptr, query_starts_ptr, rows_ptr, computed_ptr = plan
    PARTS: gl.constexpr = G.PARTS
    run = _run_index(index)
    sequence, first_q_row, split, splits, partial, query_start, query_count = read_task(
        plan_ptr, query_starts_ptr, run // (G.KV_HEADS * PARTS)
    )
    row = gl.load(rows_ptr + sequence)
    computed = gl.load(computed_ptr + row).to(gl.int32)
    first = first_visible(computed + first_q_row // G.GROUP, G.WINDOW, G.CHUNKED)
    end = computed + gl.minimum((first_q_row + G.BLOCK_M - 1) // G.GROUP + 1, query_count)
    if G.SEGMENT:
        first, end = split_segments(first, end, split, splits, G)
    else:
        first, end = split_keys(first, end, split, splits, G.BLOCK_N)
    tile_count = gl.maximum((end - first + G.BLOCK_N - 1) // G.BLOCK_N, 1)
    return (
        (run // PARTS % G.KV_HEADS, first_q_row, query_start, query_count, computed),
        (row, first, end, tile_count, run % PARTS * G.BLOCK_V),
        (split, splits, partial),
    )
