"""Adapters in Triton. Nothing is sorted: a band of tokens is multiplied by each slot that it uses.

No launch depends on the slots, and a token's sums have the same order in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.adapters.reference import StackedSlots
from outrider_kernels.ops import RmsNorm, fused

_ROWS, _RANKS, _COLUMNS = 64, 16, 64
_PART_INPUTS = 1024  # few tokens would give the first product too few programs, so it is split


class FusedSlots(StackedSlots):
    def add(
        self, onto: Tensor, x: Tensor, norm: RmsNorm | None, slots: Tensor, scale: float = 1.0
    ) -> None:
        (count, rank, inputs), outputs, tokens = self._downs.shape, onto.shape[1], len(x)
        bands, parts = triton.cdiv(tokens, _ROWS), triton.cdiv(inputs, _PART_INPUTS)
        between = x.new_empty(tokens, parts, rank, dtype=torch.float32)
        common = (between, slots, self._ranks, tokens, rank, parts, _ROWS, _RANKS, _COLUMNS)
        x = x if norm is None else fused.rms_norm(x, norm)
        _down[(bands, count, parts * triton.cdiv(rank, _RANKS))](
            x, self._downs, *common, inputs, _PART_INPUTS
        )
        _up[(bands, triton.cdiv(outputs, _COLUMNS))](
            onto, self._ups, *common, outputs, float(scale)
        )


@triton.jit(do_not_specialize=["slots_ptr", "token_count"])
def _down(
    x_ptr: tl.tensor,
    downs_ptr: tl.tensor,
    between_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    token_count: tl.tensor,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUTS: tl.constexpr,
    PART_INPUTS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot, part = tl.program_id(1).to(tl.int64), tl.program_id(2) % PARTS
    first, rank = tl.program_id(2) // PARTS * RANKS, tl.load(ranks_ptr + slot)
    is_own = tl.load(slots_ptr + tokens, tokens < token_count, -1) == slot
    if (first >= rank) | (tl.sum(is_own.to(tl.int32)) == 0):
        return
    lines = first + tl.arange(0, RANKS)
    y = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(part * PART_INPUTS, tl.minimum((part + 1) * PART_INPUTS, INPUTS), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + tokens * INPUTS + columns, is_own & (columns < INPUTS), 0.0)
        at = (slot * RANK + lines[:, None]) * INPUTS + columns
        down = tl.load(downs_ptr + at, (lines[:, None] < rank) & (columns < INPUTS), 0.0)
        y = tl.dot(x, tl.trans(down), y, input_precision="ieee")
    at = (tokens * PARTS + part) * RANK + lines[None, :]
    tl.store(between_ptr + at, y, is_own & (lines[None, :] < rank))


@triton.jit(do_not_specialize=["slots_ptr", "token_count"])
def _up(
    onto_ptr: tl.tensor,
    ups_ptr: tl.tensor,
    between_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    token_count: tl.tensor,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    scale: tl.tensor,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slots = tl.load(slots_ptr + tokens, tokens < token_count, -1)
    y = tl.zeros([ROWS, COLUMNS], tl.float32)
    slot = tl.max(slots)
    while slot >= 0:
        is_own, rank = slots == slot, tl.load(ranks_ptr + slot)
        for first in range(0, rank, RANKS):
            lines = first + tl.arange(0, RANKS)
            between = tl.zeros([ROWS, RANKS], tl.float32)
            for part in tl.static_range(PARTS):
                at = (tokens * PARTS + part) * RANK + lines[None, :]
                between += tl.load(between_ptr + at, is_own & (lines[None, :] < rank), 0.0)
            inside = (lines[:, None] < rank) & (columns < OUTPUTS)
            up = tl.load(ups_ptr + (slot * RANK + lines[:, None]) * OUTPUTS + columns, inside, 0.0)
            y = tl.dot(between.to(up.dtype), up, y, input_precision="ieee")
        slot = tl.max(tl.where(slots < slot, slots, -1))
    targets_ptr, changed = onto_ptr + tokens * OUTPUTS + columns, (slots >= 0) & (columns < OUTPUTS)
    tl.store(targets_ptr, tl.load(targets_ptr, changed).to(tl.float32) + y * scale, changed)
