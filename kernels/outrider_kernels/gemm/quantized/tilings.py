"""Chooses the kernel and the tile sizes of a quantized GEMM.

Those for Hopper were tuned on an H100, for an 8B model and, in block FP8, for Qwen3.5.
"""

from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.tilings import WAVE_PROGRAMS, Tiling, fastest
from outrider_kernels.quantized import QuantizedWeight

_WIDE = 16384  # outputs
# So that warm-up covers them all, tilings change only after 1, 16, 32 and 64n rows, up to this.
_MANY_ROWS = 1024

# Each with the time of one wave of programs, in µs at K = 4,096.
_W8A8 = {
    Tiling(32, 512, 4, 4, use_tma=True): 6.3,
    Tiling(64, 256, 4, 6, use_tma=True): 7.3,
    Tiling(64, 256, 8, 4, block_m=128, use_tma=True): 9.3,
    Tiling(128, 256, 4, 4, use_tma=True): 9.4,
    Tiling(128, 128, 8, 6, block_m=128, use_tma=True): 14,
    Tiling(256, 128, 4, 5, use_tma=True): 13.9,
    Tiling(256, 128, 8, 4, block_m=128, use_tma=True): 24,
}


def tiling_for(
    rows: int, itemsize: int, weight: QuantizedWeight, fast_paths: FastPaths, *, invariant: bool
) -> Tiling | None:
    """None where it is faster to dequantize the weight for cuBLAS."""
    if rows == 1 and FastPath.FEW_ROWS in fast_paths and not invariant:
        converts_fp8 = FastPath.SMALL_BATCHES in fast_paths and _has_whole_blocks(weight)
        return _fp8_gemv(weight) if converts_fp8 else _elementwise(weight)
    if FastPath.ROUNDED_INPUTS in fast_paths and itemsize == 2 and supports_w8a8(weight):
        if weight.group == weight.width:
            return fastest(_W8A8, rows if rows <= _MANY_ROWS else 8 * _MANY_ROWS, weight.outputs)
        return _w8a8_blocks(rows, weight, invariant=invariant)
    if rows > (512 if weight.is_int4 else 256) and not invariant:
        return None
    if FastPath.SMALL_BATCHES not in fast_paths or itemsize > 2:
        tiling = Tiling(64, 64, 4, 3, block_m=16 if rows <= 16 else 64)  # fits every card
    elif rows <= (64 if weight.outputs > _WIDE else 192):
        tile_rows = next((count for count in (16, 32) if rows <= count), 64)
        # The order of summing depends on block_k.
        tiling = Tiling(64, 128 if invariant else 256, 4, 4 if rows <= 16 else 3, block_m=tile_rows)
    else:
        tiling = Tiling(
            128, 128, 4 if weight.is_int4 and weight.zeros is None else 8, 3, block_m=128
        )
    return tiling if invariant else tiling._replace(split_k=_split_k(rows, weight, tiling))


def _elementwise(weight: QuantizedWeight) -> Tiling:
    """Here `stages` is the number of steps whose loads are in flight."""
    per_warp, max_warps = 1024 // weight.bits, weight.bits
    warps = next((count for count in (1, 2, 4) if count * per_warp >= weight.width), max_warps)
    return Tiling(8, per_warp * warps, warps, 4, elementwise=True)


def supports_w8a8(weight: QuantizedWeight) -> bool:
    """Whether its inputs may be quantized, and no step of 128 columns spans two groups."""
    fits = weight.group == weight.width or weight.group % 128 == 0
    return weight.quantize_activations and weight.bits == 8 and weight.zeros is None and fits


def _has_whole_blocks(weight: QuantizedWeight) -> bool:
    """Also in each half, if it turns out to be gated."""
    is_plain = weight.zeros is None and weight.scale_rows > 1
    return is_plain and weight.outputs % (2 * weight.scale_rows) == 0


def _fp8_gemv(weight: QuantizedWeight) -> Tiling:
    if weight.width <= 2048:
        return Tiling(4, 512, 2, 4, elementwise=True, converts_fp8=True)
    warps = 4 if weight.outputs > weight.width else 8
    return Tiling(8, 256 * warps, warps, 2, elementwise=True, converts_fp8=True)


def _w8a8_blocks(rows: int, weight: QuantizedWeight, *, invariant: bool) -> Tiling:
    rows = rows if rows <= _MANY_ROWS else 8 * _MANY_ROWS
    large = Tiling(128, 128, 4, 3, block_m=128, use_tma=True)
    if rows > 64 and large.programs(rows, weight.outputs) > WAVE_PROGRAMS:
        return large
    tiling = Tiling(64, 128, 4, 6, use_tma=True)
    if weight.outputs > _WIDE:  # so that more programs fit on an SM
        tiling = tiling._replace(stages=4)
    if rows > 64 and tiling.programs(rows, weight.outputs) > 2 * WAVE_PROGRAMS:
        tiling = tiling._replace(block_m=128, stages=4)
    headroom = 1 if invariant else WAVE_PROGRAMS // tiling.programs(rows, weight.outputs)
    splits = (count for count in (4, 2) if count <= headroom and weight.width % (256 * count) == 0)
    split_k = next(splits, 1)
    return tiling._replace(
        split_k=split_k, block_m=16 if rows <= 16 and split_k > 1 else tiling.block_m
    )


def _split_k(rows: int, weight: QuantizedWeight, tiling: Tiling) -> int:
    """Dequantizing needs several programs on each SM to keep it busy."""
    headroom = (
        WAVE_PROGRAMS * (3 if tiling.block_m <= 32 else 2) // tiling.programs(rows, weight.outputs)
    )
    return next((split_k for split_k in (4, 2) if split_k <= min(headroom, weight.width // 512)), 1)
