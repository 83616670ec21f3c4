"""What the prefill kernels share: their compile-time settings, and the reading of a task."""

from dataclasses import dataclass

import triton
import triton.language as tl

from outrider_kernels.attention.flashdecoding.prefill.planning import HEADER_FIELDS, TASK_FIELDS
from outrider_kernels.attention.flashdecoding.segments import first_trailing

_HEADER_FIELDS = tl.constexpr(HEADER_FIELDS)
_TASK_FIELDS = tl.constexpr(TASK_FIELDS)


@dataclass(frozen=True)
class Geometry:
    """A kernel's compile-time settings, as one argument. Most come from `constants`."""

    SCALE_LOG2: float
    CAP_LOG2: float
    WINDOW: int
    CHUNKED: bool
    KV_HEADS: int
    GROUP: int
    HEAD_DIM: int
    PAGE_TOKENS: int
    INVARIANT: bool
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_DIM: int
    VALUE_DIM: int
    BLOCK_V: int  # the values' columns in one run of a task
    PARTS: int  # such runs
    SEGMENT: int  # the keys in one, or 0 if the sums need not follow `segments`


@triton.jit
def read_task(
    plan_ptr: tl.tensor, query_starts_ptr: tl.tensor, task: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Its fields, then where its sequence's queries start, and their number."""
    task_ptr = plan_ptr + _HEADER_FIELDS + task * _TASK_FIELDS
    sequence, first_q_row = tl.load(task_ptr), tl.load(task_ptr + 1)
    split, splits, partial = tl.load(task_ptr + 2), tl.load(task_ptr + 3), tl.load(task_ptr + 4)
    query_start = tl.load(query_starts_ptr + sequence)
    query_count = (tl.load(query_starts_ptr + sequence + 1) - query_start).to(tl.int32)
    return sequence, first_q_row, split, splits, partial, query_start, query_count


@triton.jit
def split_keys(
    first: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One split of the keys in [first, end), in whole tiles. It may be empty."""
    tiles = (end - first + BLOCK_N - 1) // BLOCK_N
    split_end = first + tiles * (split + 1) // splits * BLOCK_N
    return first + tiles * split // splits * BLOCK_N, tl.minimum(split_end, end)


@triton.jit
def split_segments(
    first: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `split_keys`. Split 0 has the leading segments, and each of the others has one."""
    split_end = first_trailing(first, end, splits - 1, G.SEGMENT) + split * G.SEGMENT
    first = tl.where(split == 0, first // G.BLOCK_N * G.BLOCK_N, split_end - G.SEGMENT)
    return first, tl.minimum(split_end, end)
