"""Finds the tiles of the cache that a step's sequences share, so that each is expanded once.

Only the device has the page table, so this part of the plan is a kernel.
"""

import triton
import triton.language as tl

from outrider_kernels.latent_attention.flashdecoding.projection_kernels import TILE_FIELDS

_TILE_FIELDS = tl.constexpr(TILE_FIELDS)


@triton.jit(do_not_specialize=["tiles_ptr", "table_stride", "rows_ptr"])
def drop_shared_tiles(
    tiles_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    places_ptr: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the list of `expand_latents`, less the tiles on the same pages as the first sequence.

    `places_ptr` gets each tile's place in the new list, or that of the tile that stands for it.
    """
    tl.static_assert(TILE_KEYS % PAGE_TOKENS == 0)
    count, kept = tl.load(tiles_ptr).to(tl.int32), 0
    for start in range(0, count, BLOCK):
        lead, lead_end = tl.load(tiles_ptr + 1), tl.load(tiles_ptr + 3)
        lead_pages_ptr = page_table_ptr + tl.load(rows_ptr + lead) * table_stride
        tiles = start + tl.arange(0, BLOCK)
        used, ptrs = tiles < count, tiles_ptr + 1 + tiles * _TILE_FIELDS
        sequences, firsts = tl.load(ptrs, used, 0), tl.load(ptrs + 1, used, 0)
        ends = tl.load(ptrs + 2, used, 0)
        pages_ptrs = page_table_ptr + tl.load(rows_ptr + sequences, used, 0) * table_stride
        may_share = used & (sequences != lead) & (firsts + TILE_KEYS <= tl.minimum(ends, lead_end))
        at = firsts[:, None] // PAGE_TOKENS + tl.arange(0, TILE_KEYS // PAGE_TOKENS)[None, :]
        pages = tl.load(pages_ptrs[:, None] + at, may_share[:, None], 0)
        differs = pages != tl.load(lead_pages_ptr + at, may_share[:, None], 0)
        is_kept = used & ~(may_share & (tl.sum(differs.to(tl.int32), 1) == 0))

        places = kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(places_ptr + tiles, tl.where(is_kept, places, firsts // TILE_KEYS), used)
        kept_ptrs = kept_ptr + 1 + places * _TILE_FIELDS
        tl.store(kept_ptrs, sequences, is_kept)
        tl.store(kept_ptrs + 1, firsts, is_kept)
        tl.store(kept_ptrs + 2, ends, is_kept)
        kept += tl.sum(is_kept.to(tl.int32), 0)
    tl.store(kept_ptr, kept)
