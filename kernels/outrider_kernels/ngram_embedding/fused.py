"""The n-gram embedding in Triton. The GPU hashes the tokens and reads the host's table itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider_kernels.dependent_launch import launch_options, pdl_wait
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.ngram_embedding.reference import GateWeights, NGramSpec, NGramTable
from outrider_kernels.norm_rope.fused import normed
from outrider_kernels.paged_tokens import PagedTokens

_VARYING = ["ids_ptr", "table_stride", "rows_ptr", "positions_ptr"]
_BLOCK = 1024


class FusedNGramEmbedding:
    """The states are written by a kernel of their own, after all tokens have read them."""

    def __init__(self, spec: NGramSpec, dtype: torch.dtype, fast_paths: FastPaths) -> None:
        self._spec, self._dtype = spec, dtype
        self._launch = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)

    def look_up(
        self, ids: Tensor, table: NGramTable, states: Tensor, tokens: PagedTokens
    ) -> Tensor:
        spec, (row_count, head_dim) = self._spec, table.rows.shape
        out = states.new_empty(len(ids), spec.heads * head_dim, dtype=self._dtype)
        _look_up[(len(ids),)](
            *(ids, table.rows, table.byte_values, *table[3:], out),
            *(table.held.start, len(table.held), row_count, *self._located(states, tokens)),
            *(spec.max_order, spec.heads_per_order, spec.eos_id, head_dim),
            *map(triton.next_power_of_2, (spec.heads, head_dim)),
            **self._launch,
        )
        return out

    def add(
        self,
        streams: Tensor,
        projected: Tensor,
        weights: GateWeights,
        ids: Tensor,
        states: Tensor,
        tokens: PagedTokens,
    ) -> None:
        spec, (token_count, count, hidden) = self._spec, streams.shape
        inputs, block = torch.empty_like(streams), triton.next_power_of_2(hidden)
        _gate[(token_count * count,)](
            *(streams, projected, *weights[:3], weights.eps, inputs, count, hidden, block),
            num_warps=min(max(block // 512, 1), 16),
            **self._launch,
        )
        grid = (token_count, triton.cdiv(spec.channels, _BLOCK))
        located, conv = self._located(states, tokens), (spec.conv_taps, spec.max_order, _BLOCK)
        _convolve[grid](streams, inputs, weights.conv_weight, *located, *conv, **self._launch)
        sizes = (triton.next_power_of_2(spec.ring_size), _BLOCK // 2)
        _save_states[(token_count, triton.cdiv(spec.channels + 1, _BLOCK // 2))](
            ids, inputs, *located, *sizes, **self._launch
        )

    def _located(self, states: Tensor, tokens: PagedTokens) -> tuple[Tensor | int, ...]:
        table, spec = tokens.page_table, self._spec
        return (
            *(states, table, table.stride(0), tokens.rows, tokens.positions),
            *(*states.stride()[:2], tokens.page_tokens, spec.ring_size, spec.channels),
        )


@triton.jit
def _history_of(
    token: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    PAGE_TOKENS: tl.constexpr,
    HISTORY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its position, how many of its history's tokens this pass has, and the others' state."""
    row, position = tl.load(rows_ptr + token), tl.load(positions_ptr + token)
    new = 0
    for back in tl.static_range(1, HISTORY + 1):
        is_inside = (token >= back) & (position >= back)
        new += (tl.load(rows_ptr + token - back, is_inside, -1) == row).to(tl.int32)
    page = tl.maximum(position - new - 1, 0) // PAGE_TOKENS
    return position, new, tl.load(table_ptr + row * table_stride + page).to(tl.int64)


@triton.jit(do_not_specialize=[*_VARYING, "first_held", "held_count", "row_count"])
def _look_up(
    ids_ptr: tl.tensor,
    embeddings_ptr: tl.tensor,
    byte_values_ptr: tl.tensor,
    multipliers_ptr: tl.tensor,
    head_sizes_ptr: tl.tensor,
    head_offsets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_held: tl.tensor,
    held_count: tl.tensor,
    row_count: tl.tensor,
    states_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RING: tl.constexpr,
    CHANNELS: tl.constexpr,
    MAX_ORDER: tl.constexpr,
    HEADS_PER_ORDER: tl.constexpr,
    EOS_ID: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    HEADS: tl.constexpr = (MAX_ORDER - 1) * HEADS_PER_ORDER
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HEADS)[:, None]
    position, new, slot = _history_of(
        token, table_ptr, table_stride, rows_ptr, positions_ptr, PAGE_TOKENS, MAX_ORDER - 1
    )
    hashes = tl.load(ids_ptr + token) * tl.load(multipliers_ptr) + tl.zeros_like(heads)
    has_ended = position < 0
    for back in tl.static_range(1, MAX_ORDER):
        at = slot * SLOT_STRIDE + (position - back) % RING * ENTRY_STRIDE + CHANNELS
        old = tl.load(states_ptr + at, (back > new) & (back <= position), 0.0).to(tl.int64)
        earlier = old + tl.load(ids_ptr + token - back, back <= new, 0)
        has_ended |= (earlier == EOS_ID) | (back > position)
        term = tl.where(has_ended, EOS_ID, earlier) * tl.load(multipliers_ptr + back)
        hashes = tl.where(heads >= (back - 1) * HEADS_PER_ORDER, hashes ^ term, hashes)
    local = hashes % tl.load(head_sizes_ptr + heads, heads < HEADS, 1)
    local += tl.load(head_offsets_ptr + heads, heads < HEADS, 0) - first_held

    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside, is_held = (heads < HEADS) & (dims < HEAD_DIM), (local >= 0) & (local < held_count)
    found = tl.load(embeddings_ptr + local % row_count * HEAD_DIM + dims, inside & is_held, 0)
    if byte_values_ptr is not None:
        found = tl.load(byte_values_ptr + found.to(tl.int32))
    tl.store(out_ptr + (token * HEADS + heads) * HEAD_DIM + dims, found, inside)


@triton.jit
def _gate(
    streams_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    conv_norm_ptr: tl.tensor,
    eps: tl.tensor,
    inputs_ptr: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program adds the gated value to one stream, and norms it for the convolution."""
    pdl_wait(PDL)
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, of_stream = columns < HIDDEN, index % STREAMS * HIDDEN + columns
    projected_ptr += index // STREAMS * (STREAMS + 1) * HIDDEN
    x = tl.load(streams_ptr + index * HIDDEN + columns, inside, 0.0).to(tl.float32)
    key = tl.load(projected_ptr + of_stream, inside, 0.0).to(tl.float32)
    value = tl.load(projected_ptr + STREAMS * HIDDEN + columns, inside, 0.0).to(tl.float32)
    key = normed(key, tl.load(key_norm_ptr + of_stream, inside, 0.0), eps, HIDDEN)
    query = normed(x, tl.load(query_norm_ptr + of_stream, inside, 0.0), eps, HIDDEN)
    score = tl.sum(key * query) * HIDDEN**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    value *= tl.sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0.0)))
    tl.store(streams_ptr + index * HIDDEN + columns, x + value, inside)
    value = normed(value, tl.load(conv_norm_ptr + of_stream, inside, 0.0), eps, HIDDEN)
    tl.store(inputs_ptr + index * HIDDEN + columns, value, inside)


@triton.jit(do_not_specialize=_VARYING[1:])
def _convolve(
    streams_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    states_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RING: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, new, slot = _history_of(
        token, table_ptr, table_stride, rows_ptr, positions_ptr, PAGE_TOKENS, (TAPS - 1) * DILATION
    )
    inside, total = channels < CHANNELS, tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        x = tl.zeros_like(total)
        if back <= new:
            x += tl.load(inputs_ptr + (token - back) * CHANNELS + channels, inside, 0.0)
        elif back <= position:
            entry = slot * SLOT_STRIDE + (position - back) % RING * ENTRY_STRIDE
            x += tl.load(states_ptr + entry + channels, inside, 0.0)
        total += x * tl.load(weight_ptr + tap * CHANNELS + channels, inside, 0.0)
    streams_ptr += token * CHANNELS + channels
    tl.store(streams_ptr, tl.load(streams_ptr, inside) + total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=_VARYING)
def _save_states(
    ids_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    states_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    rows_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    RING: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_RING: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each state is written by the last of its tokens.

    A later state may copy from one that is being written, but only entries that stay as they are.
    """
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row, following = tl.load(rows_ptr + token), tl.load(positions_ptr + token) + 1
    goes_on = tl.load(rows_ptr + token + 1, token + 1 < tl.num_programs(0), -1) == row
    pages_ptr = table_ptr + row * table_stride
    target = tl.load(pages_ptr + (following - 1) // PAGE_TOKENS).to(tl.int64)
    if tl.load(pages_ptr + following // PAGE_TOKENS, goes_on, -1) == target:
        return
    position, new, source = _history_of(
        token, table_ptr, table_stride, rows_ptr, positions_ptr, PAGE_TOKENS, RING
    )
    back = tl.arange(0, BLOCK_RING)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = (position - back + RING) % RING * ENTRY_STRIDE + channels
    inside = (back < RING) & (channels < ENTRY_STRIDE)
    is_new, is_moved = (
        inside & (back <= new),
        inside & (back > tl.where(source == target, RING, new)),
    )
    entries = tl.load(states_ptr + source * SLOT_STRIDE + at, is_moved & (back <= position), 0.0)
    input_at = (token - back) * CHANNELS + channels
    entries += tl.load(inputs_ptr + input_at, is_new & (channels < CHANNELS), 0.0)
    ids = tl.load(ids_ptr + token - back, back <= new, 0).to(tl.float32)
    entries = tl.where(is_new & (channels == CHANNELS), ids, entries)
    tl.store(states_ptr + target * SLOT_STRIDE + at, entries, is_new | is_moved)
