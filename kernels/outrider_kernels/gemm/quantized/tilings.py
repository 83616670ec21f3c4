"""Which kernel takes a product on quantized weights, and in what tiles.

Those for Hopper were the fastest on an H100, for the matrices of an 8B model.
"""

from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.gemm.tilings import WAVE_PROGRAMS, Tiling, quickest
from outrider_kernels.quantized import QuantizedWeight

_WIDE = 16384  # outputs
# For the warm-up's sake, a tiling changes only after 1, 16, 32 and multiples of 64 rows up to this.
_MANY_ROWS = 1024

# Each with the time that a wave of them takes, in µs for 4,096 inputs.
_EIGHT_BITS = {
    Tiling(32, 512, 4, 4, by_tma=True): 6.3,
    Tiling(64, 256, 4, 6, by_tma=True): 7.3,
    Tiling(64, 256, 8, 4, rows=128, by_tma=True): 9.3,
    Tiling(128, 256, 4, 4, by_tma=True): 9.4,
    Tiling(128, 128, 8, 6, rows=128, by_tma=True): 14,
    Tiling(256, 128, 4, 5, by_tma=True): 13.9,
    Tiling(256, 128, 8, 4, rows=128, by_tma=True): 24,
}


def tiling_for(
    rows: int, itemsize: int, weight: QuantizedWeight, fast_paths: FastPaths, *, invariant: bool
) -> Tiling | None:
    """None where it is quicker to write the weight out for cuBLAS."""
    if rows == 1 and FastPath.FEW_ROWS in fast_paths and not invariant:
        return _elementwise(weight)
    if FastPath.ROUNDED_INPUTS in fast_paths and itemsize == 2 and _takes_eight_bits(weight):
        return _in_eight_bits(rows, weight)
    if rows > (512 if weight.is_int4 else 256) and not invariant:
        return None
    if FastPath.SMALL_BATCHES not in fast_paths or itemsize > 2:
        tiling = Tiling(64, 64, 4, 3, rows=16 if rows <= 16 else 64)  # fits every card
    elif rows <= (64 if weight.outputs > _WIDE else 192):
        tile_rows = next((count for count in (16, 32) if rows <= count), 64)
        # The order of a sum depends on a tile's inputs.
        tiling = Tiling(64, 128 if invariant else 256, 4, 4 if rows <= 16 else 3, rows=tile_rows)
    else:
        tiling = Tiling(128, 128, 4 if weight.is_int4 and weight.zeros is None else 8, 3, rows=128)
    return tiling if invariant else tiling._replace(parts=_parts(rows, weight, tiling))


def _elementwise(weight: QuantizedWeight) -> Tiling:
    """`stages` counts the steps whose codes are on their way."""
    per_warp, most_warps = 1024 // weight.bits, weight.bits
    warps = next((count for count in (1, 2, 4) if count * per_warp >= weight.width), most_warps)
    return Tiling(8, per_warp * warps, warps, 4, elementwise=True)


def _takes_eight_bits(weight: QuantizedWeight) -> bool:
    fits = weight.group == weight.width or weight.group % 128 == 0
    return weight.quantize_activations and weight.bits == 8 and weight.zeros is None and fits


def _in_eight_bits(rows: int, weight: QuantizedWeight) -> Tiling:
    if weight.group == weight.width:
        return quickest(_EIGHT_BITS, rows if rows <= _MANY_ROWS else 8 * _MANY_ROWS, weight.outputs)
    # A step must have one scale a line, and needs registers for a sum of its own.
    if rows <= 64:
        return Tiling(64, 128, 4, 6, by_tma=True)
    if rows <= 256 or weight.outputs > _WIDE:
        return Tiling(64, 128, 4, 4, rows=128, by_tma=True)
    return Tiling(128, 128, 8, 5, rows=128, by_tma=True)


def _parts(rows: int, weight: QuantizedWeight, tiling: Tiling) -> int:
    """Decoding takes several programs on each multiprocessor to keep it busy."""
    room = WAVE_PROGRAMS * (3 if tiling.rows <= 32 else 2) // tiling.programs(rows, weight.outputs)
    return next((parts for parts in (4, 2) if parts <= min(room, weight.width // 512)), 1)
