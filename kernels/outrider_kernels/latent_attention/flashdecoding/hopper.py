"""`decode_latents` for Hopper, in Triton's Gluon dialect, which its interpreter cannot run.

Only two tiles of the cache fit in shared memory. With so few, Triton's own pipeline waits for each
copy as soon as it has started it. Here one tile arrives while the other is multiplied.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from outrider_kernels.attention.flashdecoding.prefill.hopper.rings import TILE_LAYOUT, async_load
from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.latent_attention.flashdecoding.attention_kernels import read_split

_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([4, 1], [32, 1], [4, 1], [0, 1]))
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed


@gluon.jit(do_not_specialize=["table_stride", "rows_ptr"])
def decode_latents_hopper(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    splits_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor | None,
    L: gl.constexpr,
    QUERIES: gl.constexpr,
    GROUP: gl.constexpr,
    SCALE_LOG2: gl.constexpr,
    PAGE_TOKENS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """For one warp group, and a rank and a shared key that are powers of two."""
    GROUPS: gl.constexpr = L.HEADS // GROUP
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    group = gl.program_id(0) % GROUPS
    sequence, first, end, partial, partial_count = read_split(splits_ptr, GROUPS)
    if partial_count == 0:
        pdl_wait(PDL)
        return
    row = gl.load(rows_ptr + sequence)
    position = gl.load(computed_ptr + row).to(gl.int32)
    end = gl.minimum(end, position + QUERIES)
    paging = (cache_ptr, page_table_ptr + row * table_stride, end)
    first_tile = _locate(paging, first, L, PAGE_TOKENS, BLOCK_N)
    second_tile = _locate(paging, first + BLOCK_N, L, PAGE_TOKENS, BLOCK_N)
    if PDL:  # into L2, a line at a time, while the queries are still being absorbed
        lines = gl.arange(0, 16, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        ptrs = first_tile + gl.minimum(64 * lines, L.SLOT_DIM - 1)
        gl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [ptrs], gl.int32, False, 1
        )

    dtype: gl.constexpr = cache_ptr.dtype.element_ty
    queries = gl.allocate_shared_memory(dtype, [BLOCK_M, L.RANK], TILE_LAYOUT)
    rope_queries = gl.allocate_shared_memory(dtype, [BLOCK_M, L.ROPE_DIM], TILE_LAYOUT)
    latents = gl.allocate_shared_memory(dtype, [2, BLOCK_N, L.RANK], TILE_LAYOUT)
    rope_keys = gl.allocate_shared_memory(dtype, [2, BLOCK_N, L.ROPE_DIM], TILE_LAYOUT)
    weights = gl.allocate_shared_memory(
        dtype, [BLOCK_N, BLOCK_M], gl.NVMMASharedLayout(2 * BLOCK_M, 16)
    )
    q_rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
    query_ptrs = queries_ptr + _head_rows(sequence, group, q_rows, L, QUERIES, GROUP) * L.SLOT_DIM
    pdl_wait(PDL)
    _copy(queries, rope_queries, query_ptrs, QUERIES * GROUP)
    _copy(latents.index(0), rope_keys.index(0), first_tile, end - first)
    _copy(latents.index(1), rope_keys.index(1), second_tile, end - first - BLOCK_N)

    tokens = gl.arange(0, BLOCK_M, gl.SliceLayout(0, SUMS)) // GROUP
    last_seen = gl.minimum(position + tokens, end - 1)[None, :]
    offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(1, SUMS))[:, None]
    m_i = gl.full([BLOCK_M], -1e30, gl.float32, gl.SliceLayout(0, SUMS))
    zeros = gl.full([BLOCK_N, BLOCK_M], 0, gl.float32, SUMS)
    sums, acc = zeros, gl.full([L.RANK, BLOCK_M], 0, gl.float32, SUMS)
    for tile in range((end - first + BLOCK_N - 1) // BLOCK_N):
        start, slot = first + tile * BLOCK_N, tile % 2
        async_copy.wait_group(1)
        fence_async_shared()
        _barrier()
        pending = warpgroup_mma(
            rope_keys.index(slot), rope_queries.permute((1, 0)), zeros, use_acc=False, is_async=True
        )
        pending = warpgroup_mma(
            latents.index(slot), queries.permute((1, 0)), pending, is_async=True
        )
        later_tile = _locate(paging, start + 2 * BLOCK_N, L, PAGE_TOKENS, BLOCK_N)
        products = warpgroup_mma_wait(0, deps=[pending])
        scores = gl.where(start + offsets <= last_seen, products * SCALE_LOG2, float("-inf"))
        m_new = gl.maximum(m_i, gl.max(scores, 0))
        exps, rescale = gl.exp2(scores - m_new[None, :]), gl.exp2(m_i - m_new)[None, :]
        weights.store(exps.to(dtype))
        m_i, sums, acc = m_new, sums * rescale + exps, acc * rescale
        fence_async_shared()
        _barrier()
        acc = warpgroup_mma(latents.index(slot).permute((1, 0)), weights, acc)
        _barrier()  # every warp has read the tile
        _copy(latents.index(slot), rope_keys.index(slot), later_tile, end - start - 2 * BLOCK_N)

    l_i = gl.maximum(gl.sum(sums, 0), 1e-30)
    result = gl.convert_layout(acc * (1 / l_i)[None, :], _STORE_LAYOUT)
    ranks = gl.arange(0, L.RANK, gl.SliceLayout(1, _STORE_LAYOUT))[:, None]
    columns = gl.arange(0, BLOCK_M, gl.SliceLayout(0, _STORE_LAYOUT))[None, :]
    if out_ptr is not None:  # noqa: SIM102 (only this test is made at compile time)
        if partial_count == 1:
            out_rows = _head_rows(sequence, group, columns, L, QUERIES, GROUP)
            gl.store(out_ptr + out_rows * L.RANK + ranks, result, columns < QUERIES * GROUP)
            return
    at = (partial * GROUPS + group) * (QUERIES * GROUP)
    gl.store(partials_ptr + (at + columns) * L.RANK + ranks, result, columns < QUERIES * GROUP)
    lse_rows = gl.arange(0, BLOCK_M, gl.SliceLayout(0, SUMS))
    gl.store(lse_ptr + at + lse_rows, m_i + gl.log2(l_i), lse_rows < QUERIES * GROUP)


@gluon.jit
def _head_rows(
    sequence: tl.tensor,
    group: tl.tensor,
    q_rows: tl.tensor,
    L: gl.constexpr,
    QUERIES: gl.constexpr,
    GROUP: gl.constexpr,
) -> tl.tensor:
    """Where the program's query rows are among all tokens' heads."""
    return (sequence * QUERIES + q_rows // GROUP) * L.HEADS + group * GROUP + q_rows % GROUP


@gluon.jit
def _locate(
    paging: tl.tuple,
    start: tl.tensor,
    L: gl.constexpr,
    PAGE_TOKENS: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> tl.tensor:
    """Pointers to a tile's slots, [BLOCK_N, 1]. Past the end they repeat the last."""
    cache_ptr, pages_ptr, end = paging
    positions = start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, _COPY_LAYOUT))[:, None]
    positions = gl.minimum(positions, end - 1)
    slots = gl.load(pages_ptr + positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS
    return cache_ptr + slots.to(gl.int64) * L.SLOT_DIM


@gluon.jit
def _copy(
    latents: gl.shared_memory_descriptor,
    ropes: gl.shared_memory_descriptor,
    row_ptrs: tl.tensor,
    row_count: tl.tensor,
) -> None:
    """Start one group of copies. The rows past `row_count` become zeros, if any row is left."""
    if row_count > 0:
        used = gl.arange(0, latents.shape[0], gl.SliceLayout(1, _COPY_LAYOUT))[:, None] < row_count
        ranks = gl.arange(0, latents.shape[1], gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        dims = gl.arange(0, ropes.shape[1], gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
        async_load(latents, row_ptrs + ranks, used, ".cg")
        async_load(ropes, row_ptrs + latents.shape[1] + dims, used, ".cg")
    async_copy.commit_group()
