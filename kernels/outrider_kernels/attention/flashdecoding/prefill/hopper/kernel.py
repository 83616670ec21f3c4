"""The kernel's entry point: allocates the rings, and gives each warp group its role."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from outrider_kernels.attention.flashdecoding.prefill.hopper.consumer import consume
from outrider_kernels.attention.flashdecoding.prefill.hopper.producer import produce
from outrider_kernels.attention.flashdecoding.prefill.hopper.rings import (
    new_barriers,
    new_ring,
)
from outrider_kernels.attention.flashdecoding.prefill.hopper.runs import (
    CONSUMER_ROWS,
)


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
    Q_STAGES: gl.constexpr,
    KV_STAGES: gl.constexpr,
    TURNS: gl.constexpr,
) -> None:
    """For a grid of one program an SM, with four warps and all of the SM's registers."""
    CONSUMERS: gl.constexpr = G.BLOCK_M // CONSUMER_ROWS
    dtype: gl.constexpr = queries_ptr.dtype.element_ty
    rings = (
        new_ring(dtype, Q_STAGES * CONSUMERS, CONSUMER_ROWS, G.BLOCK_DIM, 1),
        new_ring(dtype, KV_STAGES, G.BLOCK_N, G.BLOCK_DIM, CONSUMERS),
        new_ring(dtype, KV_STAGES, G.BLOCK_N, G.BLOCK_V, CONSUMERS),
    )
    turns = new_barriers(CONSUMERS, 1)
    plan = (plan_ptr, query_starts_ptr, rows_ptr, computed_ptr)
    inputs = (queries_ptr, query_stride, keys_ptr, values_ptr, page_table_ptr, table_stride)
    outputs = (out_ptr, partials_ptr, lse_ptr)
    if CONSUMERS == 2:
        gl.warp_specialize(
            [
                (consume, (rings, turns, plan, outputs, sinks_ptr, 0, G, TURNS)),
                (consume, (rings, turns, plan, outputs, sinks_ptr, 1, G, TURNS)),
                (produce, (rings, plan, inputs, G)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (rings, turns, plan, outputs, sinks_ptr, 0, G, TURNS)),
                (consume, (rings, turns, plan, outputs, sinks_ptr, 1, G, TURNS)),
                (consume, (rings, turns, plan, outputs, sinks_ptr, 2, G, TURNS)),
                (produce, (rings, plan, inputs, G)),
            ],
            [4, 4, 4],
            [160, 160, 32],
        )
