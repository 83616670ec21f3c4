"""The decode kernels' tile sizes, and how many KV splits fill the device."""

from typing import Any

import triton

from outrider_kernels.attention.base import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.attention.flashdecoding.planning import SplitBudget
from outrider_kernels.attention.flashdecoding.tiles import (
    AttentionTiling,
    head_shrink,
    min_block_m,
    multiprocessors,
    wide_tiling,
)

_MIN_SAVED_BYTES = 48 << 20  # of one layer's KV; for less, the extra kernel and merge cost more
_MERGE_VALUES = 4096  # that a program of a merge kernel loads at once


def narrow_tiling(spec: AttentionSpec, tokens: int = 1) -> AttentionTiling:
    """For one token, or a few of one sequence."""
    if tokens == 1 and (tuned := _hopper_tiling(spec)):
        return tuned[0]
    q_rows = min_block_m(spec, tokens)
    is_like_wide = spec.invariant or tokens > 1
    keys = wide_tiling(spec).block_n if is_like_wide else max(64 // head_shrink(spec), 16)
    if spec.fp8_cache and q_rows == 16:  # smaller programs, to keep as many bytes in flight
        return AttentionTiling(q_rows, keys, 2, 3)
    return AttentionTiling(q_rows, keys, 8 if tokens > 1 and q_rows > 64 else 4, 3)


def shared_tiling(spec: AttentionSpec) -> AttentionTiling:
    """For a prefix that many sequences share."""
    if head_shrink(spec) == 4 and _hopper_tiling(spec):
        return AttentionTiling(32, 64, 8, 2)
    return wide_tiling(spec)


def fused_rope_tiling(spec: AttentionSpec) -> tuple[AttentionTiling, int]:
    """With the most splits that a sequence gets. A tile waits in registers, so it is small."""
    q_rows, shrink = _group_rows(spec), head_shrink(spec)
    is_narrow = spec.head_dim * spec.dtype.itemsize <= 128
    keys = 128 if is_narrow else {1: 64, 2: 32, 4: 32}.get(shrink, 16)
    if tiles.capability(spec.device)[0] < 8:  # a T4 has 64 KiB of shared memory
        keys = max(keys // 2, 16)
    per_multiprocessor = 2 if shrink == 1 and q_rows <= 8 else 1  # as many as have registers
    splits = max(per_multiprocessor * multiprocessors(spec.device) // spec.kv_heads, 1)
    splits -= splits % 16 if splits > 32 else 0  # 64 merge in half the time of 66
    max_keys = spec.window or spec.max_row_pages * spec.page_tokens
    return AttentionTiling(q_rows, keys, 8, 1), min(splits, triton.cdiv(max_keys, keys), 128)


def budget_for(spec: AttentionSpec, rows: int) -> SplitBudget:
    programs = multiprocessors(spec.device)
    group = spec.query_heads // spec.kv_heads
    key_bytes = 2 * spec.kv_heads * spec.head_dim * (spec.fp8_cache or spec.dtype).itemsize
    per_multiprocessor = 2 if rows == 1 and not spec.invariant else 6
    if rows <= 32 and (tuned := _hopper_tiling(spec)):
        per_multiprocessor = tuned[1]
    unique_splits = max(per_multiprocessor * programs // spec.kv_heads, 1)
    min_unique_keys = 128 if spec.head_dim <= 64 else 64
    if spec.window:
        unique_splits = min(unique_splits, rows * triton.cdiv(spec.window, min_unique_keys))
    is_split = spec.window is None or spec.window > min_unique_keys
    return SplitBudget(
        unique_splits=unique_splits if is_split else 0,
        min_unique_keys=min_unique_keys,
        shared_splits=max(programs // spec.kv_heads, 1),
        min_shared_keys=256,
        members_per_split=shared_tiling(spec).block_m // group,
        min_saved_keys=_MIN_SAVED_BYTES // key_bytes,
    )


def worth_sharing(spec: AttentionSpec, budget: SplitBudget, graph_rows: int | None) -> bool:
    """Whether the rows' windows can overlap enough to pay for the launch of cascade attention."""
    if not spec.window:
        return True
    return (graph_rows or 0) * (spec.window - budget.min_shared_keys) > budget.min_saved_keys


def merge_launch(
    spec: AttentionSpec, rows: int, partials: int, queries: int = 1
) -> tuple[tuple[int, int, int], dict[str, Any]]:
    """The grid and constants of a merge kernel, for sequences of about so many `partials`."""
    at_once = min(triton.next_power_of_2(partials), 128)
    dims = min(_MERGE_VALUES // at_once, triton.next_power_of_2(spec.head_dim))
    return (queries * spec.query_heads, triton.cdiv(spec.head_dim, dims), rows), {
        "KV_HEADS": spec.kv_heads,
        "GROUP": spec.query_heads // spec.kv_heads,
        "HEAD_DIM": spec.head_dim,
        "MERGE_PARTIALS": at_once,
        "MERGE_DIMS": dims,
    }


def _hopper_tiling(spec: AttentionSpec) -> tuple[AttentionTiling, int] | None:
    """Measured on an H100 for one token: the tiling, and the splits an SM in a small batch."""
    q_rows, shrink = _group_rows(spec), head_shrink(spec)
    is_usual = spec.dtype.itemsize == 2 and not spec.invariant and not spec.fp8_cache
    if not is_usual or q_rows > 16 or tiles.capability(spec.device)[0] not in (9, 10):
        return None
    if spec.head_dim <= 64:
        return AttentionTiling(max(q_rows, 8), 64, 2, 3), 6
    if shrink == 2 and q_rows <= 2:
        return AttentionTiling(2, 32, 4, 3), 4
    if shrink == 2:
        return AttentionTiling(16, 64, 8, 2), 2
    return (AttentionTiling(max(q_rows, 8), 64, 8, 2), 2) if shrink == 4 else None


def _group_rows(spec: AttentionSpec) -> int:
    return int(triton.next_power_of_2(spec.query_heads // spec.kv_heads))
