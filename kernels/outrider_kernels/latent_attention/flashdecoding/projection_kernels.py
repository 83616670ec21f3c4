"""The products with the up-projection, `kv_b`, which is [heads, nope + value, rank].

Absorbed attention multiplies each head's query by its key rows, and its result by its value rows.
Those kernels load their weights while the previous one still runs. Expanded attention multiplies
the cached latents by all of it.
"""

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.merging import merge_partials
from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.latent_attention.flashdecoding.rope_kernels import cache_token, rotate

TILE_FIELDS = 3  # sequence, first key, end

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)


@triton.jit(do_not_specialize=["query_starts_ptr", "token_count", "slots_ptr"])
def absorb_queries(
    owned_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    token_count: tl.tensor,
    kv_b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    query_stride: tl.tensor,
    new_ptr: tl.tensor | None,
    new_stride: tl.tensor,
    norm_ptr: tl.tensor | None,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor | None,
    slots_ptr: tl.tensor | None,
    cache_ptr: tl.tensor | None,
    L: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (blocks of the rank and one for RoPE, heads, blocks of tokens).

    With `new_ptr` it also does the work of `rope_and_cache_latents`, in one more block.
    """
    BLOCKS: tl.constexpr = (L.RANK + BLOCK_C - 1) // BLOCK_C
    block, head = tl.program_id(0), tl.program_id(1)
    tokens, owned = _owned_tokens(owned_ptr, query_starts_ptr, token_count, BLOCK_T)
    queries_ptr += tokens * query_stride + head * L.QUERY_DIM
    out_ptr += (tokens * L.HEADS + head) * L.SLOT_DIM
    if tl.max(owned.to(tl.int32)) == 0:
        pdl_wait(PDL)
    elif block < BLOCKS:
        dims, ranks = tl.arange(0, L.BLOCK_NOPE), block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
        at = (head * L.KV_DIM + dims[:, None]) * L.RANK + ranks
        weights = tl.load(kv_b_ptr + at, (dims[:, None] < L.NOPE_DIM) & (ranks < L.RANK), 0.0)
        pdl_wait(PDL)
        queries = tl.load(queries_ptr + dims[None, :], owned & (dims[None, :] < L.NOPE_DIM), 0.0)
        absorbed = tl.dot(queries, weights, input_precision="ieee")
        tl.store(out_ptr + ranks, absorbed, owned & (ranks < L.RANK))
    elif block == BLOCKS:
        pdl_wait(PDL)
        rotate(queries_ptr + L.NOPE_DIM, out_ptr + L.RANK, owned, cos_sin_ptr, tokens, L)
    elif new_ptr is not None:
        pdl_wait(PDL)
        first = tl.program_id(2) * BLOCK_T
        for token in range(first + head, tl.minimum(first + BLOCK_T, token_count), L.HEADS):
            cache_token(
                token, new_ptr, new_stride, norm_ptr, eps, cos_sin_ptr, slots_ptr, cache_ptr, L
            )


@triton.jit(do_not_specialize=["query_starts_ptr", "token_count"])
def project_values(
    owned_ptr: tl.tensor,
    query_starts_ptr: tl.tensor,
    token_count: tl.tensor,
    kv_b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    attended_ptr: tl.tensor,
    L: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """From attended latents to values. The grid is (blocks of a value, heads, blocks of tokens)."""
    tokens, owned = _owned_tokens(owned_ptr, query_starts_ptr, token_count, BLOCK_T)
    if tl.max(owned.to(tl.int32)) == 0:
        pdl_wait(PDL)
        return
    columns, weights = _load_value_weights(kv_b_ptr, L, BLOCK_C)
    pdl_wait(PDL)
    rows, ranks = tokens * L.HEADS + tl.program_id(1), tl.arange(0, L.BLOCK_RANK)[None, :]
    attended = tl.load(attended_ptr + rows * L.RANK + ranks, owned & (ranks < L.RANK), 0.0)
    values = tl.dot(attended, tl.trans(weights), input_precision="ieee")
    inside = owned & (columns[None, :] < L.VALUE_DIM)
    tl.store(out_ptr + rows * L.VALUE_DIM + columns[None, :], values, inside)


@triton.jit
def merge_and_project_values(
    ranges_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    kv_b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    L: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`merge_planned` and `project_values` in one launch, for a few sequences of one query."""
    head, token = tl.program_id(1), tl.program_id(2)
    at = tl.load(ranges_ptr + 2 * token) * L.HEADS + head
    partial_count = tl.load(ranges_ptr + 2 * token + 1)
    columns, weights = _load_value_weights(kv_b_ptr, L, BLOCK_C)
    pdl_wait(PDL)
    merged = merge_partials(
        partials_ptr + at * L.RANK, lse_ptr + at, partial_count, tl.arange(0, L.BLOCK_RANK),
        L.HEADS, 1, L.RANK, 1, BLOCK_P,
    )  # fmt: skip
    out_ptr += (token * L.HEADS + head) * L.VALUE_DIM + columns
    inside = columns < tl.where(partial_count > 0, L.VALUE_DIM, 0)
    tl.store(out_ptr, tl.sum(weights.to(tl.float32) * merged, 1), inside)


@triton.jit
def _owned_tokens(
    owned_ptr: tl.tensor, query_starts_ptr: tl.tensor, token_count: tl.tensor, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's tokens, [BLOCK_T, 1], and which are this plan's. Flags start at its first."""
    offsets = tl.program_id(2) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    tokens, owned = offsets.to(tl.int64), offsets < token_count
    if owned_ptr is not None:
        tokens += tl.load(query_starts_ptr)
        owned = tl.load(owned_ptr + offsets, owned, 0) != 0
    return tokens, owned


@triton.jit
def _load_value_weights(
    kv_b_ptr: tl.tensor, L: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's columns of a value, and their weights as [BLOCK_C, rank]."""
    columns = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    rows = tl.program_id(1) * L.KV_DIM + L.NOPE_DIM + columns[:, None]
    ranks = tl.arange(0, L.BLOCK_RANK)[None, :]
    inside = (columns[:, None] < L.VALUE_DIM) & (ranks < L.RANK)
    return columns, tl.load(kv_b_ptr + rows * L.RANK + ranks, inside, 0.0)


@triton.jit(do_not_specialize=["table_stride", "rows_ptr", "tiles_ptr"])
def expand_latents(
    tiles_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    kv_b_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    L: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write every head's keys and values for tiles of cached tokens, each as one page.

    `tiles_ptr` has their number, and then their fields.
    """
    COLUMNS: tl.constexpr = L.HEADS * L.KV_DIM
    BLOCKS: tl.constexpr = (COLUMNS + BLOCK_C - 1) // BLOCK_C
    for run in range(tl.program_id(0), tl.load(tiles_ptr) * BLOCKS, tl.num_programs(0)):
        tile, block = run // BLOCKS, run % BLOCKS
        tile_ptr = tiles_ptr + 1 + tile * _TILE_FIELDS
        pages_ptr = page_table_ptr + tl.load(rows_ptr + tl.load(tile_ptr)) * table_stride
        offsets = tl.arange(0, BLOCK_T)[:, None]
        # Past the end it repeats the last key, which nothing reads.
        positions = tl.minimum(tl.load(tile_ptr + 1) + offsets, tl.load(tile_ptr + 2) - 1)
        pages = tl.load(pages_ptr + positions // PAGE_TOKENS).to(tl.int64)
        slot_ptrs = cache_ptr + (pages * PAGE_TOKENS + positions % PAGE_TOKENS) * L.SLOT_DIM
        columns = block * BLOCK_C + tl.arange(0, BLOCK_C)
        weight_ptrs = kv_b_ptr + columns[:, None] % COLUMNS * L.RANK
        acc = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for start in range(0, L.RANK, BLOCK_K):
            ranks = start + tl.arange(0, BLOCK_K)[None, :]
            latents = tl.load(slot_ptrs + ranks, ranks < L.RANK, 0.0)
            weights = tl.load(weight_ptrs + ranks, ranks < L.RANK, 0.0)
            acc = tl.dot(latents, tl.trans(weights), acc, input_precision="ieee")

        first_rows = (tile * BLOCK_T + offsets).to(tl.int64) * L.HEADS
        rows, dims = first_rows + columns[None, :] // L.KV_DIM, columns[None, :] % L.KV_DIM
        expanded, inside = acc.to(keys_ptr.dtype.element_ty), columns[None, :] < COLUMNS
        tl.store(keys_ptr + rows * L.QUERY_DIM + dims, expanded, inside & (dims < L.NOPE_DIM))
        value_ptrs = values_ptr + rows * L.VALUE_DIM + dims - L.NOPE_DIM
        tl.store(value_ptrs, expanded, inside & (dims >= L.NOPE_DIM))
        ropes = tl.arange(0, L.BLOCK_ROPE)[None, :]
        for head in tl.range(block, L.HEADS, BLOCKS, num_stages=1):
            rope_keys = tl.load(slot_ptrs + L.RANK + ropes, ropes < L.ROPE_DIM)
            key_ptrs = keys_ptr + (first_rows + head) * L.QUERY_DIM + L.NOPE_DIM + ropes
            tl.store(key_ptrs, rope_keys, ropes < L.ROPE_DIM)
