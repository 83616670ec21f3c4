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


class ExpertPlan(NamedTuple):
    """How the experts will run, which decides what dispatch must prepare."""

    block_m: int  # the most pairs in a block
    quantize_to: torch.dtype | None  # for W8A8, the dtype of the tokens' codes
    tilings: tuple[GroupedTiling, GroupedTiling] | None  # up and down; None for `grouped_fp8`


# By `block_m`: the tilings of the first GEMM and of the second, tuned on an H100. There are three
# sizes, because warm-up runs no step between its longest graph and the largest step.
_PLAIN = {
    16: (GroupedTiling(64, 128, 4, 4),) * 2,
    64: (GroupedTiling(64, 128, 4, 3, levels=3), GroupedTiling(128, 64, 4, 4, levels=2)),
    256: (GroupedTiling(128, 64, 8, 4, levels=2),) * 2,
}
_FP4 = {
    16: (GroupedTiling(128, 64, 4, 8), GroupedTiling(64, 128, 4, 5)),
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
    ups, downs = _tilings(up), _tilings(down)
    medium_from, large_from = (12, 160) if ups is _WEIGHT_ONLY else (8, 64)
    block_m = 16 if per_expert < medium_from else 64
    if per_expert >= large_from:
        block_m = max(ups.keys() & downs.keys())
    return ExpertPlan(block_m, None, (ups[block_m][0], downs[block_m][1]))


def _tilings(stack: Weight) -> dict[int, tuple[GroupedTiling, GroupedTiling]]:
    if isinstance(stack, Tensor):
        return _PLAIN
    return _FP4 if isinstance(stack, PackedFp4) else _WEIGHT_ONLY
