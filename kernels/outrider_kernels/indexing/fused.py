"""`reference` in Triton. For one model, each kernel has one variant, whatever the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.compiles import unspecialized_jit
from outrider_kernels.indexing.reference import (
    NO_TOKEN,
    DraftInputs,
    FixedLength,
    HeadState,
    RowState,
)
from outrider_kernels.paged_tokens import PagedTokens

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_MAX_WIDTH = tl.constexpr(32)  # of a row's last token and its drafts
_BLOCK = tl.constexpr(512)


def slots(tokens: PagedTokens) -> Tensor:
    table, rows, positions = tokens.page_table, tokens.rows, tokens.positions
    out = positions.new_empty(len(rows))
    _slots[(triton.cdiv(len(rows), _BLOCK.value),)](
        table, table.stride(0), *_contiguous(rows, positions), out, len(rows), tokens.page_tokens
    )
    return out


def draft_inputs(state: RowState, head: HeadState, rows: Tensor, count: int) -> DraftInputs:
    assert count < _MAX_WIDTH.value
    size, (_, ring, feature_size) = len(rows), head.features.shape
    # Each step's positions are 16-byte aligned, or kernels that read them would compile again.
    stride = size + size % 2
    positions = rows.new_empty(2, 1 + count, stride)[..., :size]
    out = DraftInputs(rows.new_empty(size), head.features.new_empty(size, feature_size), *positions)
    sizes = (stride, count, ring, feature_size)
    _draft_inputs[_grid(head, rows)](*state, *head, rows.contiguous(), *out, *sizes)
    return out


def tokens_to_verify(state: RowState, rows: Tensor, drafts: Tensor) -> tuple[Tensor, Tensor]:
    size, count = drafts.shape
    assert count < _MAX_WIDTH.value
    out = rows.new_empty(size * (1 + count)), rows.new_empty(size * (1 + count))
    inputs = (rows.contiguous(), drafts, *drafts.stride(), count)
    _tokens_to_verify[(size,)](*state, *inputs, *out, num_warps=1)
    return out


def previous_features(
    head: HeadState, features: Tensor, rows: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _contiguous(features, rows, positions)
    out = features.new_empty(features.shape), rows.new_empty(len(rows)), rows.new_empty(len(rows))
    _previous_features[_grid(head, rows)](*head, *inputs, *out, *head.features.shape)
    return out


def keep_features(head: HeadState, features: Tensor, rows: Tensor, positions: Tensor) -> None:
    inputs = _contiguous(features, rows, positions)
    _keep_features[_grid(head, rows)](head.features, *inputs, *head.features.shape[1:])


def accept(
    state: RowState,
    rows: Tensor,
    advances: Tensor,
    drafts: Tensor,
    sampled: tuple[Tensor, Tensor],
    fixed: FixedLength | None,
) -> tuple[Tensor, Tensor]:
    size, count = drafts.shape
    assert count < _MAX_WIDTH.value
    out = rows.new_empty(size), rows.new_empty(size, 1 + count, 2, dtype=torch.float32)
    inputs = (*_contiguous(rows, advances, *sampled), drafts, *drafts.stride(), count)
    # In one warp, no thread can store a row's fraction before another has loaded it.
    _accept[(size,)](state.last_tokens, *inputs, *(fixed or [None] * 3), *out, num_warps=1)
    return out


def _contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _grid(head: HeadState, rows: Tensor) -> tuple[int, int]:
    """A program for each block of each one's features, and one even if there are none."""
    return len(rows), max(triton.cdiv(head.features.shape[2], _BLOCK.value), 1)


@unspecialized_jit
def _slots(
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    token_count: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    inside = tokens < token_count
    rows = tl.load(rows_ptr + tokens, inside, 0)
    positions = tl.load(positions_ptr + tokens, inside, 0)
    pages = tl.load(table_ptr + rows * table_stride + positions // PAGE_TOKENS, inside, 0)
    tl.store(out_ptr + tokens, pages.to(tl.int64) * PAGE_TOKENS + positions % PAGE_TOKENS, inside)


@unspecialized_jit
def _draft_inputs(
    last_tokens_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    out_ids_ptr: tl.tensor,
    out_features_ptr: tl.tensor,
    out_positions_ptr: tl.tensor,
    out_steps_ptr: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    RING: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    row = tl.load(rows_ptr + index)
    last, first = tl.load(computed_ptr + row), tl.load(firsts_ptr + row)
    last_token = tl.load(last_tokens_ptr + row)
    if SIZE > 0:
        kept_ptr = rings_ptr + (row * RING + (last + RING - 1) % RING) * SIZE
        features = tl.load(kept_ptr + columns, columns < SIZE)
        tl.store(out_features_ptr + index * SIZE + columns, features, columns < SIZE)
    if tl.program_id(1) == 0:
        offsets = tl.arange(0, _MAX_WIDTH)
        at = offsets * out_stride + index
        tl.store(out_ids_ptr + index, last_token)
        tl.store(out_positions_ptr + at, last + offsets, offsets <= count)
        tl.store(out_steps_ptr + at, tl.maximum(last - 1, first) + offsets, offsets <= count)


@unspecialized_jit
def _tokens_to_verify(
    last_tokens_ptr: tl.tensor,
    computed_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    row_stride: tl.tensor,
    draft_stride: tl.tensor,
    count: tl.tensor,
    out_ids_ptr: tl.tensor,
    out_positions_ptr: tl.tensor,
) -> None:
    index, offsets = tl.program_id(0), tl.arange(0, _MAX_WIDTH)
    row, inside = tl.load(rows_ptr + index), offsets <= count
    drafts_ptr += index * row_stride
    drafts = tl.load(drafts_ptr + (offsets - 1) * draft_stride, inside & (offsets > 0), 0)
    ids = tl.where(offsets > 0, drafts, tl.load(last_tokens_ptr + row))
    positions = tl.load(computed_ptr + row) + offsets
    tl.store(out_ids_ptr + index * (1 + count) + offsets, ids, inside)
    tl.store(out_positions_ptr + index * (1 + count) + offsets, positions, inside)


@unspecialized_jit
def _previous_features(
    rings_ptr: tl.tensor,
    firsts_ptr: tl.tensor,
    features_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_features_ptr: tl.tensor,
    out_rows_ptr: tl.tensor,
    out_positions_ptr: tl.tensor,
    all_rows: tl.tensor,
    RING: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    row, position = tl.load(rows_ptr + token), tl.load(positions_ptr + token) - 1
    is_in_pass = tl.load(rows_ptr + token - 1, token > 0, -1) == row
    is_shared = position < tl.load(firsts_ptr + row)
    if is_in_pass:
        previous = tl.load(features_ptr + (token - 1) * SIZE + columns, columns < SIZE)
    else:
        kept_ptr = rings_ptr + (row * RING + (position + RING) % RING) * SIZE
        previous = tl.load(kept_ptr + columns, columns < SIZE)
    tl.store(out_features_ptr + token * SIZE + columns, previous, columns < SIZE)
    if tl.program_id(1) == 0:
        tl.store(out_rows_ptr + token, tl.where(is_shared, all_rows - 1, row))
        tl.store(out_positions_ptr + token, tl.where(is_shared, 0, position))


@unspecialized_jit
def _keep_features(
    rings_ptr: tl.tensor,
    features_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    RING: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    row, position = tl.load(rows_ptr + token), tl.load(positions_ptr + token)
    if tl.load(rows_ptr + token + RING, token + RING < tl.num_programs(0), -1) != row:
        features = tl.load(features_ptr + token * SIZE + columns, columns < SIZE)
        kept_ptr = rings_ptr + (row * RING + position % RING) * SIZE
        tl.store(kept_ptr + columns, features, columns < SIZE)


@unspecialized_jit
def _accept(
    last_tokens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    advances_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    row_stride: tl.tensor,
    draft_stride: tl.tensor,
    count: tl.tensor,
    fixed_drafts_ptr: tl.tensor,
    fractions_ptr: tl.tensor,
    is_exempt_ptr: tl.tensor,
    out_counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
) -> None:
    index, offsets = tl.program_id(0), tl.arange(0, _MAX_WIDTH)
    row, advances = tl.load(rows_ptr + index), tl.load(advances_ptr + index)
    at, inside = index * (1 + count) + offsets, offsets <= count
    ids, logprobs = tl.load(ids_ptr + at, inside, 0), tl.load(logprobs_ptr + at, inside, 0.0)
    drafts = tl.load(drafts_ptr + index * row_stride + offsets * draft_stride, offsets < count, 0)
    accepted = tl.min(tl.where((offsets < count) & (ids != drafts), offsets, count))
    if fractions_ptr is not None:
        due = tl.load(fractions_ptr + row) + tl.load(fixed_drafts_ptr)
        whole = due.to(tl.int32)
        tl.store(fractions_ptr + row, due - whole.to(tl.float64))
        accepted = tl.where(tl.load(is_exempt_ptr + index) != 0, accepted, tl.minimum(whole, count))
    kept = (accepted + 1) * advances
    tl.store(out_counts_ptr + index, kept)
    tl.store(last_tokens_ptr + row, tl.sum(tl.where(offsets == accepted, ids, 0)))
    tl.store(out_ptr + 2 * at, tl.where(offsets < kept, ids, _NO_TOKEN).to(tl.float32), inside)
    tl.store(out_ptr + 2 * at + 1, logprobs, inside)
