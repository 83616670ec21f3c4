"""How Triton kernels read a tile of Mamba2's state, whose last updates may still be in its log.

A tile is up to `TILE_CHANNELS` of a head's channels. As in `linear_attention/state.py`, decoding
writes the matrix only where `PERIOD` divides the position, and the true one is

    scales[-1] * matrix + sum(scales[i] * outer(x[i], b[i]) for i in range(log_length))

A scale of 0 marks an entry that is absent, and may hold NaN. The log has each tile's scales, and
then the entries, with dt * x of all channels and B of all groups. Tiles share a group's B, but
never write an entry that another reads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from outrider_kernels.linear_attention.state import PERIOD, below
from outrider_kernels.state_space.spec import TILE_CHANNELS, StateSpaceSpec


class Layout(NamedTuple):
    """A spec's sizes, and offsets into a slot. Kernels take it as one constant."""

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_channels: int
    channels: int
    head_tiles: int
    matrices: int
    scales: int
    entries: int
    entry_floats: int

    @classmethod
    def of(cls, spec: StateSpaceSpec) -> "Layout":
        scales = spec.conv_floats + spec.channels * spec.state_size
        entries = scales + PERIOD.value * spec.tiles
        entry_floats = spec.channels + spec.groups * spec.state_size
        head_tiles = spec.tiles // spec.heads
        return cls(
            *spec, spec.channels, head_tiles, spec.conv_floats, scales, entries, entry_floats
        )


def tile_shape(spec: StateSpaceSpec) -> tuple[int, int]:
    channels, state = (max(triton.next_power_of_2(n), 16) for n in (spec.head_dim, spec.state_size))
    return min(channels, TILE_CHANNELS), state


@triton.jit
def own_tile(L: tl.constexpr, BLOCK_P: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's head and group, its channels, and which of them exist."""
    head = tl.program_id(0) // L.head_tiles
    ps = tl.program_id(0) % L.head_tiles * BLOCK_P + tl.arange(0, BLOCK_P)
    exist = ps < L.head_dim if L.head_dim % BLOCK_P else tl.full([BLOCK_P], True, tl.int1)
    return head, head // (L.heads // L.groups), head * L.head_dim + ps, exist


@triton.jit
def scales_of(slot_ptr: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return slot_ptr + L.scales + tl.program_id(0) * PERIOD


@triton.jit
def load_stored(
    slot_ptr: tl.tensor, tile: tl.tuple, ns: tl.tensor, computed: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """The matrix without its log."""
    _, _, cs, in_c = tile
    ptrs = slot_ptr + L.matrices + (cs[:, None] * L.state_size + ns[None, :])
    inside = in_c[:, None] & below(ns, L.state_size, computed > 0)[None, :]
    return tl.load(ptrs, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def apply_log(
    matrix: tl.tensor,
    slot_ptr: tl.tensor,
    tile: tl.tuple,
    ns: tl.tensor,
    logged: tl.tensor,
    L: tl.constexpr,
) -> tl.tensor:
    _, group, cs, in_c = tile
    scales_ptr = scales_of(slot_ptr, L)
    matrix *= tl.load(scales_ptr + PERIOD - 1, logged > 0, 1.0)
    for index in range(logged):
        scale = tl.load(scales_ptr + index)
        entry_ptr = slot_ptr + L.entries + index * L.entry_floats
        x = tl.load(entry_ptr + cs, in_c, 0.0)
        b = tl.load(entry_ptr + L.channels + group * L.state_size + ns, ns < L.state_size, 0.0)
        if scale != 0:
            matrix += x[:, None] * (b * scale)[None, :]
    return matrix


@triton.jit
def store_matrix(
    matrix: tl.tensor, slot_ptr: tl.tensor, tile: tl.tuple, ns: tl.tensor, L: tl.constexpr
) -> None:
    """The true matrix, with an empty log."""
    _, _, cs, in_c = tile
    tl.debug_barrier()  # other threads may still read the scales
    ptrs = slot_ptr + L.matrices + (cs[:, None] * L.state_size + ns[None, :])
    tl.store(ptrs, matrix, in_c[:, None] & (ns < L.state_size)[None, :])
    indices = tl.arange(0, PERIOD)
    tl.store(scales_of(slot_ptr, L) + indices, (indices == PERIOD - 1).to(tl.float32))
