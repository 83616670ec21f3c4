"""How the Triton kernels of recurrent layers find their tokens and their states' slots."""

import numpy as np
import torch
import triton
import triton.language as tl

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.transfer import StaticBuffer, upload

CHUNK_TOKENS = 64
CHUNK = tl.constexpr(CHUNK_TOKENS)
VARYING = ["table_stride", "rows_ptr", "starts_ptr"]  # in their alignment, from step to step

_PAST_ANY_END = 1 << 30
_SCANNED_PAGES = tl.constexpr(512)


class ChunkPlan:
    """Cuts a prefill's sequences into chunks. A graph always has the same many sequences."""

    def __init__(self, device: torch.device, graph_tokens: int | None) -> None:
        self._device = device
        self._graph_tokens = graph_tokens
        self._buffer: StaticBuffer | None = None

    def chunks(self, sequences: SequenceBatch) -> torch.Tensor:
        """Each chunk's sequence and offset, on the device."""
        counts = -(-sequences.query_counts // CHUNK_TOKENS)
        owners = np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * CHUNK_TOKENS
        chunks = np.stack([owners, offsets], 1).astype(np.int32)
        if self._graph_tokens is None:
            return upload(chunks, self._device)
        padded = np.zeros((self._graph_tokens // CHUNK_TOKENS + len(counts), 2), np.int32)
        padded[: len(chunks)], padded[len(chunks) :, 1] = chunks, _PAST_ANY_END
        self._buffer = self._buffer or StaticBuffer(padded.size, torch.int32, self._device)
        self._buffer.write(padded)
        return self._buffer.tensor.view(-1, 2)


@triton.jit
def chunk_of_program(chunks_ptr: tl.tensor, starts_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    """The chunk's sequence and its offset in it, and that sequence's first token and length."""
    chunk_ptr = chunks_ptr + 2 * tl.program_id(1)
    sequence, offset = tl.load(chunk_ptr), tl.load(chunk_ptr + 1)
    start, count = tokens_of(starts_ptr, sequence)
    return sequence, offset, start, count


@triton.jit
def tokens_of(starts_ptr: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = tl.load(starts_ptr + sequence).to(tl.int64)
    return start, (tl.load(starts_ptr + sequence + 1) - start).to(tl.int32)


@triton.jit
def slot_after(slots_ptr: tl.tensor, tokens: tl.tensor, PAGE_TOKENS: tl.constexpr) -> tl.tensor:
    return tl.load(slots_ptr + tl.maximum(tokens - 1, 0) // PAGE_TOKENS).to(tl.int64)


@triton.jit
def run_of_slot(
    slots_ptr: tl.tensor, position: tl.tensor, end: tl.tensor, PAGE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The slot at `position`, and a later position up to which it does not change."""
    page = position // PAGE_TOKENS
    slot, pages = tl.load(slots_ptr + page), page + tl.arange(0, _SCANNED_PAGES)
    slots = tl.load(slots_ptr + pages, pages * PAGE_TOKENS < end, -1)
    next_page = tl.min(tl.where(slots == slot, page + _SCANNED_PAGES, pages))
    return slot, tl.minimum(next_page * PAGE_TOKENS, end)


@triton.jit
def slots_of_commit(
    slots_ptr: tl.tensor, position: tl.tensor, count: tl.tensor, PAGE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slots before and after at most a page of tokens, and how many a checkpoint gains."""
    slot = slot_after(slots_ptr, position, PAGE_TOKENS)
    last_slot = slot_after(slots_ptr, position + count, PAGE_TOKENS)
    to_page_end = (PAGE_TOKENS - position % PAGE_TOKENS) % PAGE_TOKENS
    return slot, last_slot, tl.where(slot == last_slot, 0, to_page_end)


@triton.jit
def note_place(
    places_ptr: tl.tensor, layer: tl.tensor, cache_ptr: tl.tensor, slot_stride: tl.tensor
) -> None:
    """Fills a row of a `LayerTable`. The host cannot while a graph is captured."""
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(places_ptr + 2 * layer, cache_ptr.to(tl.int64))
        tl.store(places_ptr + 2 * layer + 1, slot_stride)


@triton.jit
def place_of(
    places_ptr: tl.tensor, layer: tl.tensor, ALIGNMENT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A layer's cache and its slots' stride. The rounding only tells Triton their alignment."""
    address = tl.load(places_ptr + 2 * layer) // (4 * ALIGNMENT) * (4 * ALIGNMENT)
    stride = tl.load(places_ptr + 2 * layer + 1) // ALIGNMENT * ALIGNMENT
    return tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 4 * ALIGNMENT), stride
