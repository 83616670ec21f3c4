"""How a KV split's result becomes the output: directly, or as a partial that is merged.

A partial holds one normalized result and one log-sum-exp for each of a sequence's query rows. In a
small batch, where rows have many splits, a second kernel merges them, a slice of a head in each
program. In a large batch few rows are split, and the last split to finish merges. Both merge in a
fixed order.
"""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.tiles import init_softmax
from outrider_kernels.dependent_launch import pdl_wait


@triton.jit
def store_split(
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    partial: tl.tensor,
    partial_count: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """As the output if it is the sequence's only one, or else as a partial."""
    Q_ROWS: tl.constexpr = QUERIES * GROUP
    if partial_count == 1:
        acc /= l_i[:, None]
        store_out(out_ptr, acc, sequence, kv_head, QUERIES, KV_HEADS, GROUP, HEAD_DIM)
    else:
        q_rows = tl.arange(0, acc.shape[0])[:, None]
        at = (partial * KV_HEADS + kv_head) * Q_ROWS + q_rows
        store_partial(partials_ptr, lse_ptr, at, q_rows < Q_ROWS, m_i, l_i, acc, HEAD_DIM)


@triton.jit
def store_partial(
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    at: tl.tensor,
    used: tl.tensor,
    m_i: tl.tensor,
    l_i: tl.tensor,
    acc: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, acc.shape[1])[None, :]
    l_i = tl.maximum(l_i, 1e-30)  # a split may lie wholly outside a row's window
    tl.store(partials_ptr + at * HEAD_DIM + dims, acc / l_i[:, None], used & (dims < HEAD_DIM))
    tl.store(lse_ptr + at, (m_i + tl.log2(l_i))[:, None], used)


@triton.jit
def merge_if_last(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    first_partial: tl.tensor,
    partial_count: tl.tensor,
    arrival_count: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """After `store_split`: the last of `arrival_count` programs to get here merges."""
    Q_ROWS: tl.constexpr = QUERIES * GROUP
    BLOCK_P: tl.constexpr = max(32 // BLOCK_GROUP, 1)
    tl.debug_barrier()  # one thread's atomic then publishes every thread's stores
    arrivals_ptr += sequence * KV_HEADS + kv_head
    if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == arrival_count - 1:
        tl.store(arrivals_ptr, 0)
        at = (first_partial * KV_HEADS + kv_head) * Q_ROWS
        merged = merge_partials(
            partials_ptr + at * HEAD_DIM, lse_ptr + at, partial_count, tl.arange(0, BLOCK_DIM),
            KV_HEADS * Q_ROWS, Q_ROWS, HEAD_DIM, BLOCK_GROUP, BLOCK_P,
        )  # fmt: skip
        store_out(out_ptr, merged, sequence, kv_head, QUERIES, KV_HEADS, GROUP, HEAD_DIM)


@triton.jit
def merge_slice(
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    first_partial: tl.tensor,
    partial_count: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MERGE_PARTIALS: tl.constexpr,
    MERGE_DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The body of a merge kernel, whose grid is (query rows, slices of a head, sequences)."""
    Q_ROWS: tl.constexpr = QUERIES * GROUP
    kv_head, q_row = tl.program_id(0) // Q_ROWS, tl.program_id(0) % Q_ROWS
    dims = tl.program_id(1) * MERGE_DIMS + tl.arange(0, MERGE_DIMS)
    at = first_partial * (KV_HEADS * Q_ROWS) + tl.program_id(0)
    token = tl.program_id(2) * QUERIES + q_row // GROUP
    out_ptr += ((token * KV_HEADS + kv_head) * GROUP + q_row % GROUP) * HEAD_DIM
    pdl_wait(PDL)
    if partial_count > 1:
        merged = merge_partials(
            partials_ptr + at * HEAD_DIM, lse_ptr + at, partial_count, dims,
            KV_HEADS * Q_ROWS, 1, HEAD_DIM, 1, MERGE_PARTIALS,
        )  # fmt: skip
        tl.store(out_ptr + dims[None, :], merged, dims[None, :] < HEAD_DIM)


@triton.jit
def merge_partials(
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    partial_count: tl.tensor,
    dims: tl.tensor,
    PARTIAL_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_ROWS, dims], for `ROWS` adjacent query rows of the `PARTIAL_ROWS` in a partial."""
    q_rows = tl.arange(0, BLOCK_ROWS)[:, None]
    m_i, l_i, merged = init_softmax(BLOCK_ROWS, dims.shape[0])
    for start in range(0, partial_count, BLOCK_P):
        partials = start + tl.arange(0, BLOCK_P)[None, :]
        at, used = partials * PARTIAL_ROWS + q_rows, (partials < partial_count) & (q_rows < ROWS)
        lse = tl.load(lse_ptr + at, used, float("-inf"), cache_modifier=".cg")
        values = tl.load(
            partials_ptr + at[:, :, None] * HEAD_DIM + dims[None, None, :],
            used[:, :, None] & (dims < HEAD_DIM)[None, None, :],
            0.0,
            cache_modifier=".cg",
        )
        m_new = tl.maximum(m_i, tl.max(lse, 1))
        weights, rescale = tl.exp2(lse - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * rescale + tl.sum(weights, 1)
        merged = merged * rescale[:, None] + tl.sum(values * weights[:, :, None], 1)
        m_i = m_new
    return merged / tl.maximum(l_i, 1e-30)[:, None]  # a padding row has no partial


@triton.jit
def store_out(
    out_ptr: tl.tensor,
    acc: tl.tensor,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    q_rows, dims = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
    out_ptr += (sequence * QUERIES * KV_HEADS + kv_head) * GROUP * HEAD_DIM
    heads = q_rows // GROUP * (KV_HEADS * GROUP) + q_rows % GROUP
    inside = (q_rows < QUERIES * GROUP) & (dims < HEAD_DIM)
    tl.store(out_ptr + heads * HEAD_DIM + dims, acc, inside)
