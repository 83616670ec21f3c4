"""Chooses the kernel and the tile sizes of an unquantized GEMM.

They were tuned on an H100, within whole layers of an 8B and a 0.6B model.
"""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from outrider_kernels.fast_paths import FastPath, FastPaths

_SMALL_WEIGHT = 8 << 20  # latency-bound up to here, so four rows cost no more than one
_FEW_OUTPUTS = 512  # as routers and gates have

WAVE_PROGRAMS = 132  # one per SM


class Tiling(NamedTuple):
    """A GEMM's kernel and launch configuration."""

    block_n: int  # outputs, which are the weight's rows
    block_k: int  # inputs
    warps: int
    stages: int = 1
    elementwise: bool = False  # or else on the tensor cores
    block_m: int = 64  # on the tensor cores; with fewer, Triton would use slower instructions
    use_tma: bool = False  # the `tma` kernel, or `w8a8` for quantized weights
    split_k: int = 1  # programs that share a tile's K dimension
    converts_fp8: bool = False  # `fp8_gemv`, if `elementwise`

    def programs(self, rows: int, outputs: int) -> int:
        return -(-rows // self.block_m) * -(-outputs // self.block_n) * self.split_k


# Each with the time of one wave of programs, in µs at K = 4,096.
_LARGE = {
    Tiling(256, 64, 8, 4, block_m=128, use_tma=True): 43,
    Tiling(128, 64, 8, 6, block_m=128, use_tma=True): 25,
    Tiling(128, 128, 4, 4, use_tma=True): 18,
    Tiling(64, 128, 4, 6, use_tma=True): 15,
}


def tiling_for(rows: int, weight: Tensor, fast_paths: FastPaths) -> Tiling | None:
    """None where cuBLAS is as fast."""
    if FastPath.FEW_ROWS in fast_paths and rows <= (4 if weight.numel() <= _SMALL_WEIGHT else 2):
        return Tiling(*_elementwise(rows, *weight.shape), elementwise=True)
    if FastPath.SMALL_BATCHES in fast_paths and weight.itemsize == 2:
        if len(weight) <= _FEW_OUTPUTS and rows <= 16:  # latency-bound, so it takes long steps
            return Tiling(16, 512, 4, 4, block_m=16)
        return _on_tensor_cores(rows, len(weight))
    return None


def invariant_tiling_for(rows: int, weight: Tensor, fast_paths: FastPaths) -> Tiling:
    """Always on the tensor cores, so that a row's sums do not depend on the number of rows."""
    if not _can_use_tma(weight, fast_paths):
        return Tiling(64, 128 // weight.itemsize, 4, 3)  # fits every card's shared memory
    return _on_tensor_cores(rows, len(weight)) or fastest(_LARGE, rows, len(weight))


def capped_logits_tiling_for(weight: Tensor, fast_paths: FastPaths) -> Tiling | None:
    """In place of cuBLAS, which gains less on it than another pass over the logits costs."""
    return next(iter(_LARGE)) if _can_use_tma(weight, fast_paths) else None


def _can_use_tma(weight: Tensor, fast_paths: FastPaths) -> bool:
    return FastPath.SMALL_BATCHES in fast_paths and weight.itemsize == 2 and not weight.shape[1] % 8


def fastest(wave_times: Mapping[Tiling, float], rows: int, outputs: int) -> Tiling:
    """The tiling whose waves of programs take the least time in all."""

    def time(tiling: Tiling) -> float:
        return -(-tiling.programs(rows, outputs) // WAVE_PROGRAMS) * wave_times[tiling]

    return min(wave_times, key=time)


def _elementwise(rows: int, outputs: int, inputs: int) -> tuple[int, int, int]:
    if rows > 1:
        return (4, 256, 1) if outputs > inputs else (4, 1024, 4)
    if inputs <= 1024:
        return 2, 1024, 4
    if outputs <= 128 and 2048 < inputs <= 4096:  # a router is latency-bound, so in one step
        return 1, 4096, 8
    if outputs > inputs:
        return 2, 2048, 8
    return (4, 2048, 8) if inputs <= 8192 else (2, 2048, 4)


def _on_tensor_cores(rows: int, outputs: int) -> Tiling | None:
    """The fewer outputs, the narrower the tiles, so that there are enough to fill the GPU."""
    if rows > 64:
        return Tiling(128, 64, 8, 5, block_m=128) if rows <= 128 and outputs > 16384 else None
    if outputs > 32 * WAVE_PROGRAMS:
        return Tiling(64, 128, 4, 3 if outputs > 16384 else 4)
    return Tiling(32, 128, 4, 6) if outputs > 2048 else Tiling(16, 128, 4, 8)
