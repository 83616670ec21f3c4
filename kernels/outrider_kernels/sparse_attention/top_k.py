"""The Triton kernel that finds each token's best blocks, by a search over the scores' bits."""

import triton
import triton.language as tl

from outrider_kernels.dependent_launch import pdl_wait
from outrider_kernels.sparse_attention.indexer import VARYING


@triton.jit(do_not_specialize=VARYING)
def select_blocks(
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor | None,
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
    """A program lists one token's best blocks in order, and then the block that it is in.

    Of equal scores the earliest win. `candidates_ptr` is scratch memory of the scores' shape.
    """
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

    count = block_count
    if candidates_ptr is not None:
        candidates_ptr += token * score_stride
        count = _list_candidates(scores_ptr, candidates_ptr, block_count, TOP_BLOCKS, BLOCK)
    _, first_tile = _load_tile(scores_ptr, candidates_ptr, 0, count, BLOCK)
    cutoff, ties = _find_cutoff(first_tile, scores_ptr, candidates_ptr, count, TOP_BLOCKS)

    higher, equal = 0, 0
    for tile_start in range(0, count, BLOCK):
        blocks, tile = _load_tile(scores_ptr, candidates_ptr, tile_start, count, BLOCK)
        marks = (tile > cutoff).to(tl.int32) + ((tile == cutoff).to(tl.int32) << 16)
        sums, total = tl.cumsum(marks), tl.sum(marks)  # two counts in one scan
        equal_so_far = equal + (sums >> 16)
        is_chosen = (tile > cutoff) | ((tile == cutoff) & (equal_so_far <= ties))
        ranks = higher + (sums & 0xFFFF) + tl.minimum(equal_so_far, ties) - 1
        chosen = _slots_of(table_ptr, blocks * BLOCK_TOKENS, is_chosen, PAGE_TOKENS)
        tl.store(slots_ptr + ranks, chosen, is_chosen)
        higher += total & 0xFFFF
        equal += total >> 16
    own = block_count * BLOCK_TOKENS
    tl.store(slots_ptr + TOP_BLOCKS, _slots_of(table_ptr, own, own < length, PAGE_TOKENS))


@triton.jit
def _list_candidates(
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    block_count: tl.tensor,
    TOP_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Lists in order the blocks that may be among the best, in two passes. Returns how many.

    The cutoff among the lanes' highest scores is not above the true one, and seldom far below.
    """
    highest = tl.full([BLOCK], -1, tl.int32)
    for start in range(0, block_count, BLOCK):
        highest = tl.maximum(highest, _load_tile(scores_ptr, None, start, block_count, BLOCK)[1])
    count, floor = 0, 0
    if block_count > BLOCK:
        floor = _find_cutoff(highest, scores_ptr, None, BLOCK, TOP_BLOCKS)[0]
    for start in range(0, block_count, BLOCK):
        blocks, tile = _load_tile(scores_ptr, None, start, block_count, BLOCK)
        marks = (tile >= floor).to(tl.int32)
        tl.store(candidates_ptr + count + tl.cumsum(marks) - 1, blocks, tile >= floor)
        count += tl.sum(marks)
    tl.debug_barrier()  # other threads read the list
    return count


@triton.jit
def _find_cutoff(
    first_tile: tl.tensor,
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor | None,
    score_count: tl.tensor,
    TOP_BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The highest cutoff that enough scores reach, bit by bit, and how many equal ones are in."""
    BLOCK: tl.constexpr = first_tile.shape[0]
    cutoff, bit, reached, above = 0, 1 << 30, -1, 0  # `above` of the scores are surely in
    while (bit > 0) & (reached != TOP_BLOCKS):
        counts = (first_tile >= cutoff + bit).to(tl.int32)
        for start in range(BLOCK, score_count, BLOCK):
            _, tile = _load_tile(scores_ptr, candidates_ptr, start, score_count, BLOCK)
            counts += (tile >= cutoff + bit).to(tl.int32)
        count = tl.sum(counts)
        cutoff = tl.where(count >= TOP_BLOCKS, cutoff + bit, cutoff)
        reached = tl.where(count >= TOP_BLOCKS, count, reached)
        above = tl.where(count >= TOP_BLOCKS, above, count)
        bit >>= 1
    return cutoff, tl.where(reached == TOP_BLOCKS, TOP_BLOCKS, TOP_BLOCKS - above)


@triton.jit
def _load_tile(
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor | None,
    start: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Blocks and their scores, of all or of the candidates. Past the last one a score is -1."""
    ranks = start + tl.arange(0, BLOCK)
    if candidates_ptr is None:
        blocks, scores = ranks, tl.load(scores_ptr + ranks, ranks < tl.cdiv(count, 16) * 16, 0)
    else:
        blocks = tl.load(candidates_ptr + ranks, ranks < count, 0)
        scores = tl.load(scores_ptr + blocks)
    return blocks, tl.where(ranks < count, scores, -1)


@triton.jit
def _slots_of(
    pages_ptr: tl.tensor, positions: tl.tensor, mask: tl.tensor, PAGE_TOKENS: tl.constexpr
) -> tl.tensor:
    pages = tl.load(pages_ptr + positions // PAGE_TOKENS, mask, 0)
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS
