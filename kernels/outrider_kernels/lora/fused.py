"""LoRA's shrink and expand in Triton. Once a pass, tokens are sorted into blocks of one slot each.

No launch depends on the slots, so a CUDA graph can capture it. The result is batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.gemm.split_k import is_last_split, reduce_splits, split_k_args
from outrider_kernels.lora.reference import LoRAShape, TorchLoRASlots
from outrider_kernels.norm_rope import fused
from outrider_kernels.norm_rope.reference import RMSNormWeights

_ROWS = 32  # tokens in a block
_COLUMNS = 128
_MAX_TILE_RANKS = 64
_SPLIT_INPUTS, _MAX_SPLIT_K = 512, 16  # without split-K, shrink has too few programs


class TritonLoRASlots(TorchLoRASlots):
    """Runs the Triton kernels on the reference's stacked matrices."""

    def __init__(
        self, shape: LoRAShape, dtype: torch.dtype, device: torch.device, *, pdl: bool = False
    ) -> None:
        super().__init__(shape, dtype, device)
        self._pdl = pdl

    def group(self, slots: Tensor) -> Tensor:
        """[blocks, 2, _ROWS]: each block's slot, and its tokens. -1 is none."""
        count = len(self._ranks)
        blocks = min(len(slots) // _ROWS + count, len(slots))
        out = slots.new_empty(blocks, 2, _ROWS, dtype=torch.int32)
        _sort[(blocks,)](slots, len(slots), out, max(triton.next_power_of_2(count + 1), 32), _ROWS)
        return out

    def add(
        self,
        residual: Tensor,
        x: Tensor,
        norm: RMSNormWeights | None,
        slots: Tensor,
        scale: float = 1.0,
    ) -> None:
        (_, rank, inputs), outputs, blocks = self._lora_a.shape, residual.shape[1], len(slots)
        ranks = min(max(triton.next_power_of_2(rank), 16), _MAX_TILE_RANKS)
        columns = _COLUMNS * 2 // x.itemsize
        tiles = blocks * triton.cdiv(rank, ranks)
        split_k = min(triton.cdiv(inputs, _SPLIT_INPUTS), _MAX_SPLIT_K)
        common = (
            x.new_empty(blocks * _ROWS, rank),
            slots,
            self._ranks,
            rank,
            _ROWS,
            ranks,
            columns,
        )
        options = launch_options(self._pdl)
        x = x if norm is None else fused.rms_norm(x, norm, pdl=self._pdl)
        split = split_k_args(tiles, split_k, _ROWS * ranks, x.device)
        _shrink[(tiles, split_k)](
            x, self._lora_a, *common, inputs, **split, **options, num_stages=4
        )
        _expand[(blocks, triton.cdiv(outputs, columns))](
            residual, self._lora_b, *common, outputs, float(scale), **options, num_stages=1
        )


@triton.jit(do_not_specialize=["slots_ptr", "token_count"])
def _sort(
    slots_ptr: tl.tensor,
    token_count: tl.tensor,
    blocks_ptr: tl.tensor,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = 512
    block, counts = tl.program_id(0), tl.zeros([BINS], tl.int32)
    for start in range(0, token_count, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        slots = tl.load(slots_ptr + tokens, tokens < token_count, -1).to(tl.int32)
        counts += tl.histogram(tl.where(slots < 0, BINS - 1, slots), BINS)
    block_counts = tl.where(tl.arange(0, BINS) < BINS - 1, tl.cdiv(counts, ROWS), 0)
    is_before = tl.cumsum(block_counts, 0) <= block
    slot = tl.sum(is_before.to(tl.int32))
    taken = -ROWS * (block - tl.sum(tl.where(is_before, block_counts, 0)))
    blocks_ptr += block * 2 * ROWS
    for start in range(0, token_count, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        is_match = tl.load(slots_ptr + tokens, tokens < token_count, -1) == slot
        offs = taken + tl.cumsum(is_match.to(tl.int32), 0) - 1
        tl.store(blocks_ptr + ROWS + offs, tokens, is_match & (offs >= 0) & (offs < ROWS))
        taken += tl.sum(is_match.to(tl.int32))
    rest = tl.arange(0, ROWS)
    tl.store(blocks_ptr + ROWS + rest, -1, rest >= taken)
    tl.store(blocks_ptr, tl.where(slot < BINS, slot, -1))


@triton.jit
def _read_block(
    blocks_ptr: tl.tensor, ranks_ptr: tl.tensor, block: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's slot, that slot's rank, and its tokens. An unused block has rank 0."""
    slot = tl.load(blocks_ptr + block * 2 * ROWS).to(tl.int64)
    tokens = tl.load(blocks_ptr + (block * 2 + 1) * ROWS + tl.arange(0, ROWS)[:, None])
    return slot, tl.load(ranks_ptr + slot, slot >= 0, 0), tokens.to(tl.int64)


@triton.jit
def _shrink(
    x_ptr: tl.tensor,
    lora_a_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    partials_ptr: tl.tensor,
    arrivals_ptr: tl.tensor,
    SPLIT_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (RANK + RANKS - 1) // RANKS
    SPAN: tl.constexpr = (K + SPLIT_K * COLUMNS - 1) // (SPLIT_K * COLUMNS) * COLUMNS
    tile, split = tl.program_id(0), tl.program_id(1)
    block, first = tile // BLOCKS, tile % BLOCKS * RANKS
    slot, rank, tokens = _read_block(blocks_ptr, ranks_ptr, block, ROWS)
    pdl_wait(PDL)
    if first >= rank:
        return
    offs_n = first + tl.arange(0, RANKS)
    lora_a_ptr += (slot * RANK + offs_n[:, None]) * K
    y = tl.zeros([ROWS, RANKS], tl.float32)
    for start in range(0, SPAN, COLUMNS):
        columns = split * SPAN + start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + tokens * K + columns, (tokens >= 0) & (columns < K), 0.0)
        lora_a = tl.load(lora_a_ptr + columns, (offs_n[:, None] < rank) & (columns < K), 0.0)
        y = tl.dot(x, tl.trans(lora_a), y, input_precision="ieee")
    if SPLIT_K > 1:
        if not is_last_split(y, tile, split, partials_ptr, arrivals_ptr, SPLIT_K):
            return
        y = reduce_splits(y, tile, partials_ptr, arrivals_ptr, SPLIT_K)
    rows = block * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(shrunk_ptr + rows * RANK + offs_n[None, :], y, offs_n[None, :] < RANK)


@triton.jit
def _expand(
    out_ptr: tl.tensor,
    lora_b_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    ranks_ptr: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    N: tl.constexpr,
    scale: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    block, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, rank, tokens = _read_block(blocks_ptr, ranks_ptr, block, ROWS)
    if rank == 0:
        pdl_wait(PDL)
        return
    offs_n = tl.arange(0, RANKS)
    lora_b_ptr += (slot * RANK + offs_n[:, None]) * N + columns
    lora_b = tl.load(lora_b_ptr, (offs_n[:, None] < rank) & (columns < N), 0.0)
    pdl_wait(PDL)
    targets_ptr, changed = (out_ptr + tokens * N + columns, (tokens >= 0) & (columns < N))
    old = tl.load(targets_ptr, changed)
    shrunk_ptr += (block * ROWS + tl.arange(0, ROWS)[:, None]) * RANK + offs_n[None, :]
    y = tl.dot(tl.load(shrunk_ptr, offs_n[None, :] < RANK, 0.0), lora_b, input_precision="ieee")
    if RANK > RANKS:
        for first in range(RANKS, rank, RANKS):
            inside = (first + offs_n[:, None] < rank) & (columns < N)
            lora_b = tl.load(lora_b_ptr + first * N, inside, 0.0)
            shrunk = tl.load(shrunk_ptr + first, first + offs_n[None, :] < RANK, 0.0)
            y = tl.dot(shrunk, lora_b, y, input_precision="ieee")
    tl.store(targets_ptr, old.to(tl.float32) + y * scale, changed)
