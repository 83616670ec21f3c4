"""The indexer's Triton kernels: they compress keys and score blocks."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait

VARYING = ["table_stride", "rows_ptr", "positions_ptr"]


@triton.jit(do_not_specialize=VARYING)
def compress_keys(
    projected_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,
    block_cos_sin_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    ANGLES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token. It reads from the cache only what earlier passes wrote."""
    pdl_wait(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    row, position = tl.load(rows_ptr + token), tl.load(positions_ptr + token)
    inside = (heads < HEADS) & (dims < HEAD_DIM)
    queries = tl.load(projected_ptr + (token * (HEADS + 1) + heads) * HEAD_DIM + dims, inside, 0.0)
    queries = _norm_and_rotate(
        queries, query_norm_ptr, eps, cos_sin_ptr + token * ANGLES, ANGLES, ROTARY_DIM, HEAD_DIM
    )
    tl.store(queries_ptr + (token * HEADS + heads) * HEAD_DIM + dims, queries, inside)

    page = tl.load(table_ptr + row * table_stride + position // PAGE_TOKENS).to(tl.int64)
    page_ptr, offset = cache_ptr + page * PAGE_STRIDE + dims, position % PAGE_TOKENS
    key_ptr = projected_ptr + (token * (HEADS + 1) + HEADS) * HEAD_DIM + dims
    key = tl.load(key_ptr, dims < HEAD_DIM, 0.0)
    tl.store(page_ptr + offset * HEAD_DIM, key, dims < HEAD_DIM)
    if position % BLOCK_TOKENS == BLOCK_TOKENS - 1:
        total = key.to(tl.float32)
        for back in tl.static_range(1, BLOCK_TOKENS):
            is_new = tl.load(rows_ptr + token - back, token >= back, -1) == row
            if is_new:
                earlier = tl.load(key_ptr - back * (HEADS + 1) * HEAD_DIM, dims < HEAD_DIM, 0.0)
            else:
                earlier = tl.load(page_ptr + (offset - back) * HEAD_DIM, dims < HEAD_DIM, 0.0)
            total += earlier.to(tl.float32)
        angles_ptr = block_cos_sin_ptr + token * ANGLES
        compressed = _norm_and_rotate(
            total / BLOCK_TOKENS, key_norm_ptr, eps, angles_ptr, ANGLES, ROTARY_DIM, HEAD_DIM
        )
        at = (PAGE_TOKENS + offset // BLOCK_TOKENS) * HEAD_DIM
        tl.store(page_ptr + at, compressed, dims < HEAD_DIM)


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    cos_sin_ptr: tl.tensor,
    ANGLES: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    x, dims = x.to(tl.float32), tl.arange(0, x.shape[1])[None, :]
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
    x *= tl.load(weight_ptr + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    return rotate(x, cos_sin_ptr, ANGLES, ROTARY_DIM)


@triton.jit
def rotate(
    x: tl.tensor, cos_sin_ptr: tl.tensor, ANGLES: tl.constexpr, ROTARY_DIM: tl.constexpr
) -> tl.tensor:
    """RoPE on the first `ROTARY_DIM` channels of one token's [heads, channels]."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    dims = tl.arange(0, x.shape[1])[None, :]
    cos = tl.load(cos_sin_ptr + dims % HALF, dims < ROTARY_DIM, 1.0)
    sin = tl.load(cos_sin_ptr + ANGLES // 2 + dims % HALF, dims < ROTARY_DIM, 0.0)
    partners = tl.gather(x, tl.broadcast_to((dims + HALF) % ROTARY_DIM, x.shape), 1)
    return x * cos + partners * tl.where(dims < HALF, -sin, sin)


@triton.jit(do_not_specialize=[*VARYING, "token_count", "head_weights_ptr"])
def score_blocks(
    queries_ptr: tl.tensor,
    head_weights_ptr: tl.tensor | None,
    weight_stride: tl.tensor,
    cache_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    score_stride: tl.tensor,
    token_count: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    TOP_BLOCKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In each tile of tokens, a sequence's first one scores for the others too.

    A score is the sum of the heads' products after ReLU, each times its weight if there are any.
    It is stored as an integer that is not negative and has the same order.
    """
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row, position = tl.load(rows_ptr + token), tl.load(positions_ptr + token)
    follows = tl.load(rows_ptr + token - 1, token % TILE_TOKENS > 0, -1) == row
    if follows | (position + TILE_TOKENS < (TOP_BLOCKS + 1) * BLOCK_TOKENS):
        return
    tokens = token + tl.arange(0, TILE_TOKENS)
    tile_end = tl.minimum((token // TILE_TOKENS + 1) * TILE_TOKENS, token_count)
    is_member = tl.load(rows_ptr + tokens, tokens < tile_end, -1) == row
    members = tl.sum(is_member.to(tl.int32))
    block_count = ((position + members) // BLOCK_TOKENS).to(tl.int32)

    q_rows = tl.arange(0, TILE_TOKENS * BLOCK_HEADS)[:, None]
    member, head = q_rows // BLOCK_HEADS, q_rows % BLOCK_HEADS
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (member < members) & (head < HEADS) & (dims < HEAD_DIM)
    at = ((token + member) * HEADS + head) * HEAD_DIM + dims
    queries = tl.load(queries_ptr + at, inside, 0.0)
    if head_weights_ptr is not None:
        weight_ptrs = head_weights_ptr + (token + member) * weight_stride + head
        is_head = (member < members) & (head < HEADS)
        head_weights = tl.trans(tl.load(weight_ptrs, is_head, 0.0).to(tl.float32))
    PAGE_BLOCKS: tl.constexpr = PAGE_TOKENS // BLOCK_TOKENS
    for start in range(tl.program_id(1) * BLOCK_N, block_count, tl.num_programs(1) * BLOCK_N):
        blocks = start + tl.arange(0, BLOCK_N)
        written = blocks < block_count
        pages = tl.load(table_ptr + row * table_stride + blocks // PAGE_BLOCKS, written, 0)
        key_at = pages.to(tl.int64) * PAGE_STRIDE + (FIRST_KEY + blocks % PAGE_BLOCKS) * HEAD_DIM
        is_key = written[:, None] & (dims < HEAD_DIM)
        keys = tl.load(cache_ptr + key_at[:, None] + dims, is_key, 0.0)
        if head_weights_ptr is None:
            products = tl.maximum(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0.0)
            scores = tl.sum(tl.reshape(products, [TILE_TOKENS, BLOCK_HEADS, BLOCK_N]), 1)
            ordered = scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        else:  # transposed, so that the sum over many heads stays within a warp
            products = tl.maximum(tl.dot(keys, tl.trans(queries), input_precision="ieee"), 0.0)
            weighted = tl.reshape(products * head_weights, [BLOCK_N, TILE_TOKENS, BLOCK_HEADS])
            bits = tl.trans(tl.sum(weighted, 2)).to(tl.int32, bitcast=True)
            sizes = (bits & 0x7FFFFFFF) >> 1  # the last bit makes room for the sign
            ordered = (1 << 30) + tl.where(bits < 0, -sizes, sizes)
        score_at = tokens[:, None] * score_stride + blocks[None, :]
        tl.store(scores_ptr + score_at, ordered, is_member[:, None])
