"""Chooses the kernel and the tile sizes of MoE's grouped GEMMs."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe import grouped_fp8
from outrider_kernels.moe.reference import Experts


class GroupedTiling(NamedTuple):
    """The launch configuration of one grouped GEMM."""

    block_n: int  # the weight's rows
    block_k: int
    warps: int
    stages: int
    levels: int = 1  # the tile widths to choose from: `block_m` pairs, half as many, and so on
    registers: int | None = None  # the most for a thread, so that more programs fit on an SM
    tma_tokens: bool = False  # only the second GEMM can: the first gathers its tokens
    tma_weights: bool = False  # only for unquantized weights


class ExpertPlan(NamedTuple):
    """How the experts will run, which decides what dispatch must prepare."""

    block_m: int  # the most pairs in a block
    quantize_to: torch.dtype | None  # for W8A8, the dtype of the tokens' codes
    tilings: tuple[GroupedTiling, GroupedTiling] | None  # up and down; None for `grouped_fp8`


# For Hopper, by `block_m`: the tilings of the first GEMM and of the second.
_PLAIN = {
    16: (GroupedTiling(64, 128, 4, 4),) * 2,
    64: (GroupedTiling(128, 64, 4, 4, levels=2),) * 2,
    128: (GroupedTiling(256, 64, 8, 4, levels=2),) * 2,
}
_FP4 = {
    16: (GroupedTiling(128, 128, 4, 4),) * 2,
    64: (GroupedTiling(128, 64, 4, 5, levels=3),) * 2,
    128: (GroupedTiling(128, 64, 4, 5, levels=3),) * 2,
}
# With one `block_k`, on which their order of summing depends.
_WEIGHT_ONLY = {
    16: (GroupedTiling(64, 128, 4, 4),) * 2,
    64: (GroupedTiling(128, 128, 4, 3),) * 2,
    128: (GroupedTiling(128, 128, 4, 3),) * 2,
}


def plan_experts(
    pairs: int, itemsize: int, experts: Experts[Weight], fast_paths: FastPaths
) -> ExpertPlan:
    """Only the tiles depend on `pairs`, and every tiling sums in the same order."""
    up, down = experts.up, experts.down
    if FastPath.ROUNDED_INPUTS in fast_paths and itemsize == 2 and grouped_fp8.supports(up, down):
        return ExpertPlan(grouped_fp8.block_rows(pairs, len(up)), torch.float8_e4m3fn, None)
    per_expert = pairs // len(up)
    if FastPath.SMALL_BATCHES not in fast_paths or itemsize > 2:
        first, second = (
            GroupedTiling(64, 128 // itemsize if isinstance(stack, Tensor) else 64, 4, 3)
            for stack in (up, down)
        )
        return ExpertPlan(16 if per_expert < 8 else 64, None, (first, second))
    for_64, for_128 = (12, 56) if _tilings(up) is _WEIGHT_ONLY else (8, 64)
    block_m = 16 if per_expert < for_64 else 64 if per_expert < for_128 else 128
    return ExpertPlan(block_m, None, (_tilings(up)[block_m][0], _tilings(down)[block_m][1]))


def _tilings(stack: Weight) -> dict[int, tuple[GroupedTiling, ...]]:
    if isinstance(stack, Tensor):
        return _PLAIN
    return _FP4 if isinstance(stack, PackedFp4) else _WEIGHT_ONLY
