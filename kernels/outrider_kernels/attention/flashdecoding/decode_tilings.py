"""The decode kernels' tile sizes, and how many KV splits fill the device."""

from typing import Any, NamedTuple

import triton

from outrider_kernels.attention.base import AttentionSpec
from outrider_kernels.attention.flashdecoding.planning import SplitBudget
from outrider_kernels.attention.flashdecoding.tiles import (
    AttentionTiling,
    has_room_for_wide_heads,
    head_shrink,
    min_block_m,
    multiprocessors,
    wide_tiling,
)

_MIN_SAVED_BYTES = 48 << 20  # of one layer's KV; for less, the extra kernel and merge cost more
_MERGE_VALUES = 32  # that a thread loads at once


class FusedRopeTiling(NamedTuple):
    """The launch configuration of `FusedRopeDecode`."""

    tiling: AttentionTiling
    max_splits: int  # of a sequence
    unsplit_tiles: int  # so few take less time than a merge
    merges_apart: bool  # in a second kernel


def narrow_tiling(spec: AttentionSpec, tokens: int = 1) -> AttentionTiling:
    """For one token, or a few of one sequence."""
    q_rows = min_block_m(spec, tokens)
    if tokens == 1 and _takes_large_tiles(spec):
        return AttentionTiling(q_rows, 64, 8, 2)
    is_like_wide = spec.invariant or tokens > 1
    keys = wide_tiling(spec).block_n if is_like_wide else max(64 // head_shrink(spec), 16)
    if spec.fp8_cache and q_rows == 16:  # smaller programs, to keep as many bytes in flight
        return AttentionTiling(q_rows, keys, 2, 3)
    return AttentionTiling(q_rows, keys, 8 if tokens > 1 and q_rows > 64 else 4, 3)


def fused_rope_tiling(spec: AttentionSpec) -> FusedRopeTiling:
    """A tile of keys and values has 32 KiB, and waits in registers."""
    head_bytes = triton.next_power_of_2(spec.head_dim) * spec.dtype.itemsize
    keys = min(max((16 << 10) // head_bytes, 16), 128)
    q_rows = triton.next_power_of_2(spec.query_heads // spec.kv_heads)
    splits = min(max(2 * multiprocessors(spec.device) // spec.kv_heads, 1), 128)
    return FusedRopeTiling(AttentionTiling(q_rows, keys, 8, 1), splits, 1, has_large_partials(spec))


def budget_for(spec: AttentionSpec, rows: int) -> SplitBudget:
    programs = multiprocessors(spec.device)
    group = spec.query_heads // spec.kv_heads
    key_bytes = 2 * spec.kv_heads * spec.head_dim * (spec.fp8_cache or spec.dtype).itemsize
    per_multiprocessor = 2 if rows == 1 else 6
    if _takes_large_tiles(spec) and rows <= 32:  # fewer such programs fit on an SM
        per_multiprocessor = 1 if rows == 1 else 2
    unique_splits = max(per_multiprocessor * programs // spec.kv_heads, 1)
    min_unique_keys = 128 if spec.head_dim <= 64 else 64
    if spec.window:
        unique_splits = min(unique_splits, rows * triton.cdiv(spec.window, min_unique_keys))
    # A batch-invariant row is unsplit, as in a prefill.
    is_split = not spec.invariant and (spec.window is None or spec.window > min_unique_keys)
    return SplitBudget(
        unique_splits=unique_splits if is_split else 0,
        min_unique_keys=min_unique_keys,
        shared_splits=max(programs // spec.kv_heads, 1),
        min_shared_keys=256,
        members_per_split=wide_tiling(spec).block_m // group,
        min_saved_keys=_MIN_SAVED_BYTES // key_bytes,
    )


def has_large_partials(spec: AttentionSpec) -> bool:
    """With few KV heads a row has many splits, and with large groups each yields a lot."""
    return spec.query_heads * spec.head_dim >= 512 * spec.kv_heads**2


def merge_constants(
    spec: AttentionSpec, tiling: AttentionTiling, queries: int = 1
) -> dict[str, Any]:
    """For a merge by the last split to finish."""
    q_rows = triton.next_power_of_2(queries * spec.query_heads // spec.kv_heads)
    partial_values = q_rows * max(triton.next_power_of_2(spec.head_dim), 128)
    partials = _MERGE_VALUES * 32 * tiling.warps // partial_values
    return {"MERGE_ROWS": q_rows, "MERGE_PARTIALS": max(partials, 1)}


def merge_launch(
    spec: AttentionSpec, rows: int, partials: int, queries: int = 1
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid and constants of a merge kernel, for sequences of about so many `partials`."""
    at_once = 128 if partials > 32 else 32
    dims = min(_MERGE_VALUES * 32 * 4 // at_once, triton.next_power_of_2(spec.head_dim))
    return (queries * spec.query_heads, triton.cdiv(spec.head_dim, dims), rows), {
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.query_heads // spec.kv_heads,
        "HEAD_DIM": spec.head_dim,
        "MERGE_PARTIALS": at_once,
        "MERGE_DIMS": dims,
    }


def _takes_large_tiles(spec: AttentionSpec) -> bool:
    """For one token of wide heads: 64 keys at a time, and eight warps."""
    is_usual = not spec.invariant and not spec.fp8_cache and min_block_m(spec) == 16
    return is_usual and has_room_for_wide_heads(spec)
