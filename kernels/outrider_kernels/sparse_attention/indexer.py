"""The indexer's Triton kernels: they compress keys, score blocks and select the best."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait

_VARYING = ["table_stride", "rows_ptr", "positions_ptr"]


@triton.jit(do_not_specialize=_VARYING)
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
    HALF: tl.constexpr = ROTARY_DIM // 2
    x, dims = x.to(tl.float32), tl.arange(0, x.shape[1])[None, :]
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
    x *= tl.load(weight_ptr + dims, dims < HEAD_DIM, 0.0).to(tl.float32)
    cos = tl.load(cos_sin_ptr + dims % HALF, dims < ROTARY_DIM, 1.0)
    sin = tl.load(cos_sin_ptr + ANGLES // 2 + dims % HALF, dims < ROTARY_DIM, 0.0)
    partners = tl.gather(x, tl.broadcast_to((dims + HALF) % ROTARY_DIM, x.shape), 1)
    return x * cos + partners * tl.where(dims < HALF, -sin, sin)


@triton.jit(do_not_specialize=[*_VARYING, "token_count"])
def score_blocks(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    score_stride: tl.tensor,
    token_count: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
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
    """In each tile of tokens, a sequence's first one scores for the others too."""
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
    PAGE_BLOCKS: tl.constexpr = PAGE_TOKENS // BLOCK_TOKENS
    for start in range(tl.program_id(1) * BLOCK_N, block_count, tl.num_programs(1) * BLOCK_N):
        blocks = start + tl.arange(0, BLOCK_N)
        written = blocks < block_count
        pages = tl.load(table_ptr + row * table_stride + blocks // PAGE_BLOCKS, written, 0)
        key_at = pages.to(tl.int64) * PAGE_STRIDE + (PAGE_TOKENS + blocks % PAGE_BLOCKS) * HEAD_DIM
        is_key = written[:, None] & (dims < HEAD_DIM)
        keys = tl.load(cache_ptr + key_at[:, None] + dims, is_key, 0.0)
        products = tl.maximum(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0.0)
        scores = tl.sum(tl.reshape(products, [TILE_TOKENS, BLOCK_HEADS, BLOCK_N]), 1)
        score_at = tokens[:, None] * score_stride + blocks[None, :]
        tl.store(scores_ptr + score_at, scores, is_member[:, None])


@triton.jit(do_not_specialize=_VARYING)
def select_blocks(
    scores_ptr: tl.tensor,
    score_stride: tl.tensor,
    slots_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    BLOCK: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
    TOP_BLOCKS: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program lists one token's best blocks in order, and then the block that it is in."""
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    length = tl.load(positions_ptr + token).to(tl.int32) + 1
    block_count = length // BLOCK_TOKENS
    table_ptr += tl.load(rows_ptr + token) * table_stride
    scores_ptr += token * score_stride
    slots_ptr += token * (TOP_BLOCKS + 1)
    if block_count <= TOP_BLOCKS:
        starts = tl.arange(0, BLOCK_TOP) * BLOCK_TOKENS
        slots = _slots_of(table_ptr, starts, starts < length, PAGE_TOKENS)
        tl.store(slots_ptr + tl.arange(0, BLOCK_TOP), slots, starts < length)
        return

    # The highest cutoff that enough scores reach, bit by bit. `above` of them are surely in.
    first_tile = _score_bits(scores_ptr, 0, block_count, BLOCK)
    cutoff, bit, reached, above = 0, 1 << 30, block_count, 0
    while (bit > 0) & (reached != TOP_BLOCKS):
        counts = (first_tile >= cutoff + bit).to(tl.int32)
        for start in range(BLOCK, block_count, BLOCK):
            bits = _score_bits(scores_ptr, start, block_count, BLOCK)
            counts += (bits >= cutoff + bit).to(tl.int32)
        count = tl.sum(counts)
        cutoff = tl.where(count >= TOP_BLOCKS, cutoff + bit, cutoff)
        reached = tl.where(count >= TOP_BLOCKS, count, reached)
        above = tl.where(count >= TOP_BLOCKS, above, count)
        bit >>= 1
    ties = tl.where(reached == TOP_BLOCKS, TOP_BLOCKS, TOP_BLOCKS - above)  # the earliest are in

    higher, equal = 0, 0
    for tile_start in range(0, block_count, BLOCK):
        tile = _score_bits(scores_ptr, tile_start, block_count, BLOCK)
        marks = (tile > cutoff).to(tl.int32) + ((tile == cutoff).to(tl.int32) << 16)
        sums, total = tl.cumsum(marks), tl.sum(marks)  # two counts in one scan
        equal_so_far = equal + (sums >> 16)
        is_chosen = (tile > cutoff) | ((tile == cutoff) & (equal_so_far <= ties))
        ranks = higher + (sums & 0xFFFF) + tl.minimum(equal_so_far, ties) - 1
        positions = (tile_start + tl.arange(0, BLOCK)) * BLOCK_TOKENS
        chosen = _slots_of(table_ptr, positions, is_chosen, PAGE_TOKENS)
        tl.store(slots_ptr + ranks, chosen, is_chosen)
        higher += total & 0xFFFF
        equal += total >> 16
    own = block_count * BLOCK_TOKENS
    tl.store(slots_ptr + TOP_BLOCKS, _slots_of(table_ptr, own, own < length, PAGE_TOKENS))


@triton.jit
def _score_bits(
    scores_ptr: tl.tensor, start: tl.tensor, block_count: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Scores are not negative, so their bits order them. Past the last block it gives -1."""
    blocks = start + tl.arange(0, BLOCK)
    scores = tl.load(scores_ptr + blocks, blocks < tl.cdiv(block_count, 16) * 16, 0.0)
    return tl.where(blocks < block_count, scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)


@triton.jit
def _slots_of(
    pages_ptr: tl.tensor, positions: tl.tensor, mask: tl.tensor, PAGE_TOKENS: tl.constexpr
) -> tl.tensor:
    pages = tl.load(pages_ptr + positions // PAGE_TOKENS, mask, 0)
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS
