"""Adapters in Triton. Once a pass, tokens are sorted into bands that each use one slot.

No launch depends on the slots, and a token's sums have the same order in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import await_inputs, launch_options
from outrider_kernels.gemm.split_k import is_last_part, shared_sums, sum_parts
from outrider_kernels.lora.reference import LoRAShape, TorchLoRASlots
from outrider_kernels.norm_rope import fused
from outrider_kernels.ops import RMSNormWeights

_ROWS = 32  # of a band
_COLUMNS = 128
_MOST_RANKS = 64  # of a tile
_PART_INPUTS, _MOST_PARTS = 512, 16  # unsplit, the first product would have too few programs


class TritonLoRASlots(TorchLoRASlots):
    def __init__(
        self, shape: LoRAShape, dtype: torch.dtype, device: torch.device, *, dependent: bool = False
    ) -> None:
        super().__init__(shape, dtype, device)
        self._dependent = dependent

    def group(self, slots: Tensor) -> Tensor:
        """[bands, 2, _ROWS]: each band's slot, and its tokens. -1 is none."""
        count = len(self._ranks)
        bands = min(len(slots) // _ROWS + count, len(slots))
        out = slots.new_empty(bands, 2, _ROWS, dtype=torch.int32)
        _sort[(bands,)](slots, len(slots), out, max(triton.next_power_of_2(count + 1), 32), _ROWS)
        return out

    def add(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        (_, rank, inputs), outputs, bands = self._downs.shape, onto.shape[1], len(slots)
        ranks = min(max(triton.next_power_of_2(rank), 16), _MOST_RANKS)
        columns = _COLUMNS * 2 // x.itemsize
        tiles = bands * triton.cdiv(rank, ranks)
        parts = min(triton.cdiv(inputs, _PART_INPUTS), _MOST_PARTS)
        common = (x.new_empty(bands * _ROWS, rank), slots, self._ranks, rank, _ROWS, ranks, columns)
        options = launch_options(self._dependent)
        x = x if norm is None else fused.rms_norm(x, norm, dependent=self._dependent)
        sums = shared_sums(tiles, parts, _ROWS * ranks, x.device)
        _down[(tiles, parts)](x, self._downs, *common, inputs, **sums, **options, num_stages=4)
        _up[(bands, triton.cdiv(outputs, columns))](
            onto, self._ups, *common, outputs, float(scale), **options, num_stages=1
        )


@triton.jit(do_not_specialize=["slots_ptr", "token_count"])
def _sort(
    slots_ptr: tl.tensor,
    token_count: tl.tensor,
    bands_ptr: tl.tensor,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 512
    band, counts = tl.program_id(0), tl.zeros([BINS], tl.int32)
    for start in range(0, token_count, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        slots = tl.load(slots_ptr + tokens, tokens < token_count, -1).to(tl.int32)
        counts += tl.histogram(tl.where(slots < 0, BINS - 1, slots), BINS)
    band_counts = tl.where(tl.arange(0, BINS) < BINS - 1, tl.cdiv(counts, ROWS), 0)
    is_before = tl.cumsum(band_counts, 0) <= band
    slot = tl.sum(is_before.to(tl.int32))
    taken = -ROWS * (band - tl.sum(tl.where(is_before, band_counts, 0)))
    bands_ptr += band * 2 * ROWS
    for start in range(0, token_count, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        is_own = tl.load(slots_ptr + tokens, tokens < token_count, -1) == slot
        places = taken + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(bands_ptr + ROWS + places, tokens, is_own & (places >= 0) & (places < ROWS))
        taken += tl.sum(is_own.to(tl.int32))
    rest = tl.arange(0, ROWS)
    tl.store(bands_ptr + ROWS + rest, -1, rest >= taken)
    tl.store(bands_ptr, tl.where(slot < BINS, slot, -1))


@triton.jit
def _read_band(
    bands_ptr: tl.tensor, ranks_ptr: tl.tensor, band: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its slot, that slot's rank, and its tokens. An unused band has rank 0."""
    slot = tl.load(bands_ptr + band * 2 * ROWS).to(tl.int64)
    tokens = tl.load(bands_ptr + (band * 2 + 1) * ROWS + tl.arange(0, ROWS)[:, None])
    return slot, tl.load(ranks_ptr + slot, slot >= 0, 0), tokens.to(tl.int64)


@triton.jit
def _down(
    x_ptr: tl.tensor,
    downs_ptr: tl.tensor,
    between_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    parts_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (RANK + RANKS - 1) // RANKS
    SPAN: tl.constexpr = (INPUTS + PARTS * COLUMNS - 1) // (PARTS * COLUMNS) * COLUMNS
    tile, part = tl.program_id(0), tl.program_id(1)
    band, first = tile // BLOCKS, tile % BLOCKS * RANKS
    slot, rank, tokens = _read_band(bands_ptr, ranks_ptr, band, ROWS)
    await_inputs(DEPENDENT)
    if first >= rank:
        return
    lines = first + tl.arange(0, RANKS)
    downs_ptr += (slot * RANK + lines[:, None]) * INPUTS
    y = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(0, SPAN, COLUMNS):
        columns = part * SPAN + start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + tokens * INPUTS + columns, (tokens >= 0) & (columns < INPUTS), 0.0)
        down = tl.load(downs_ptr + columns, (lines[:, None] < rank) & (columns < INPUTS), 0.0)
        y = tl.dot(x, tl.trans(down), y, input_precision="ieee")
    if PARTS > 1:
        if not is_last_part(y, tile, part, parts_ptr, arrivals_ptr, PARTS):
            return
        y = sum_parts(y, tile, parts_ptr, arrivals_ptr, PARTS)
    rows = band * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(between_ptr + rows * RANK + lines[None, :], y, lines[None, :] < RANK)


@triton.jit
def _up(
    onto_ptr: tl.tensor,
    ups_ptr: tl.tensor,
    between_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    scale: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    band, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, rank, tokens = _read_band(bands_ptr, ranks_ptr, band, ROWS)
    if rank == 0:
        await_inputs(DEPENDENT)
        return
    lines = tl.arange(0, RANKS)
    ups_ptr += (slot * RANK + lines[:, None]) * OUTPUTS + columns
    up = tl.load(ups_ptr, (lines[:, None] < rank) & (columns < OUTPUTS), 0.0)
    await_inputs(DEPENDENT)
    targets_ptr, changed = (
        onto_ptr + tokens * OUTPUTS + columns,
        (tokens >= 0) & (columns < OUTPUTS),
    )
    old = tl.load(targets_ptr, changed)
    between_ptr += (band * ROWS + tl.arange(0, ROWS)[:, None]) * RANK + lines[None, :]
    y = tl.dot(tl.load(between_ptr, lines[None, :] < RANK, 0.0), up, input_precision="ieee")
    if RANK > RANKS:
        for first in range(RANKS, rank, RANKS):
            inside = (first + lines[:, None] < rank) & (columns < OUTPUTS)
            up = tl.load(ups_ptr + first * OUTPUTS, inside, 0.0)
            between = tl.load(between_ptr + first, first + lines[None, :] < RANK, 0.0)
            y = tl.dot(between, up, y, input_precision="ieee")
    tl.store(targets_ptr, old.to(tl.float32) + y * scale, changed)
