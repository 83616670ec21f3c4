"""Ring buffers of tiles in shared memory, between a producer and its consumers.

A ring is its slots and two barriers for each: one for when it is full, one for when it is free.
Both sides count the tiles since the kernel began, which gives a tile's slot and barrier phase.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
)

TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16))
async_load = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # renamed


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    READERS: gl.constexpr,
) -> tl.tuple:
    tiles = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, COLUMNS], TILE_LAYOUT)
    return tiles, new_barriers(SLOTS, 128), new_barriers(SLOTS, READERS)


@gluon.jit
def fill(ring: tl.tuple, count: tl.tensor, pointers: tl.tensor, mask: tl.tensor) -> None:
    """Start copying the ring's next tile, once its slot is free. Zeros go where `mask` is false."""
    tiles, full, free = ring
    slot, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(free.index(slot), lap & 1 ^ 1)
    async_load(tiles.index(slot), pointers, mask, ".cg")
    async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon.jit
def acquire(ring: tl.tuple, count: tl.tensor) -> gl.shared_memory_descriptor:
    tiles, full, _ = ring
    slot, lap = count % tiles.shape[0], count // tiles.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return tiles.index(slot)


@gluon.jit
def release(ring: tl.tuple, count: tl.tensor) -> None:
    tiles, _, free = ring
    mbarrier.arrive(free.index(count % tiles.shape[0]))
