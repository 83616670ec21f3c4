"""The persistent batch: each running request's state on the shard, by row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch, SharedPrefix
from outrider_kernels.indexing import RowState, indexing_ops_for
from outrider_kernels.lora import NO_SLOT
from outrider_kernels.transfer import StaticBuffer, upload
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import MAX_DRAFT_TOKENS
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.model_input import NO_FEATURE, ImageInputs, InputTokens, RowRope

Ints = npt.NDArray[np.int64]


LAST_SAMPLED = -1  # stands for a token whose id and position only the device knows
_FIRST_DRAFT = -2  # the same; from here down, the entries of `InputBatch.drafts`
# The columns that describe a pass's tokens. Only a vision model has those of images.
_ID, _POSITION, _ROW = range(3)
_OF_TEXT, _OF_IMAGES = slice(3), slice(3, None)
_NO_IMAGE = (NO_FEATURE, 0, 0, 0)  # as in `ImageBatch.columns`


class ImageBatch(NamedTuple):
    """The image inputs of a pass's prefilled tokens."""

    columns: Ints  # [4, tokens]: the slots and the RoPE offsets of `ImageInputs`
    last_seen: Ints | None  # as in `SequenceBatch`


@dataclass(frozen=True)
class ForwardBatch:
    """One forward pass. Its tokens are the decoding rows' first, then the prompts' chunks.

    A decoding row's tokens are its last one, and then its drafts.
    """

    decoding: Ints
    shared: Sequence[SharedPrefix]
    prefilling: Ints
    chunk_counts: Ints
    chunk_ids: Ints
    # These are in the order of the step's result: the prefilling rows, then the decoding ones.
    rows: Ints
    counts: Ints  # how far the pass advances each: 0 if that depends on its drafts
    samples: npt.NDArray[np.bool_]
    images: ImageBatch | None = None
    draft_tokens: int = 0  # of each decoding row

    @property
    def last_seen(self) -> Ints | None:
        return self.images.last_seen if self.images else None

    @property
    def decode_tokens(self) -> int:
        return len(self.decoding) * (1 + self.draft_tokens)

    @property
    def token_count(self) -> int:
        return self.decode_tokens + len(self.chunk_ids)

    @property
    def output_indices(self) -> Ints:
        """The tokens whose logits are needed: each chunk's last, then all the decoding rows'."""
        decoded = self.decode_tokens
        return np.concatenate([decoded + self.chunk_counts.cumsum() - 1, np.arange(decoded)])

    def only_chunks(self) -> "ForwardBatch":
        first, none = slice(len(self.prefilling)), self.decoding[:0]
        chunks = replace(self, rows=self.prefilling, counts=self.chunk_counts, draft_tokens=0)
        return replace(chunks, decoding=none, shared=(), samples=self.samples[first])

    def only_decoding(self) -> "ForwardBatch":
        """One token for each decoding row, with no drafts."""
        rows, none, ones = self.decoding, self.decoding[:0], np.ones_like(self.decoding)
        return ForwardBatch(rows, self.shared, none, none, none, rows, ones, ones > 0)


class InputBatch:
    """Every row's page tables, position and last token.

    They live on the device, so no step waits for the one before. One extra row pads graphs. It
    stays at position 0 of each cache group's scratch page.
    """

    def __init__(
        self,
        max_rows: int,
        max_row_pages: int,
        scratch_pages: Sequence[int],
        device: torch.device,
        image_features: Tensor | None = None,
    ) -> None:
        self.padding_row = max_rows
        self._image_features = image_features
        self._padding = (0, 0, max_rows, *_NO_IMAGE * (image_features is not None))
        self.token_columns = len(self._padding)
        self.computed_tokens = torch.zeros(max_rows + 1, dtype=torch.int64, device=device)
        self.last_tokens = torch.zeros_like(self.computed_tokens)
        self.state = RowState(self.last_tokens, self.computed_tokens)
        self.ops = indexing_ops_for(device)
        # Of the current pass: by a row's index among the decoding rows. Always valid token ids.
        self.drafts = self.last_tokens.new_zeros(max_rows, MAX_DRAFT_TOKENS)
        self.adapter_slots = torch.full_like(self.computed_tokens, NO_SLOT)
        self.rope_shifts = shifts = torch.zeros_like(self.computed_tokens)
        self._row_rope = None if image_features is None else RowRope(shifts, shifts.repeat(3, 1))
        self._lengths = self.computed_tokens.repeat(2, 1)  # as `InputTokens` reads them
        self._page_tables = [
            torch.full((max_rows + 1, max_row_pages), page, dtype=torch.int32, device=device)
            for page in scratch_pages
        ]
        # It may lag by the drafts that the last speculative pass accepted.
        self.computed_tokens_host = np.zeros(max_rows + 1, np.int64)
        self._uncomputed: dict[int, Ints] = {}  # of the tokens that a row came with
        self._device = device

    def clear(self) -> None:
        self._uncomputed.clear()

    def apply(self, step: pb.Step) -> None:
        """Make the step's changes to the rows."""
        for row in step.released_rows:
            self._uncomputed.pop(row, None)
        if step.new_rows:
            self._add(step.new_rows)
        for table, added in zip(self._page_tables, step.new_pages, strict=False):
            if added.rows:
                columns = (np.array(c, np.int64) for c in (added.rows, added.indices, added.pages))
                rows, indices, pages = self.upload(*columns)
                table[rows, indices] = pages.int()

    def _add(self, new_rows: Sequence[pb.NewRow]) -> None:
        for new in new_rows:
            # Sliced afterwards, since a slice of the field is a list.
            self._uncomputed[new.row] = np.array(new.token_ids, np.int64)[new.cached_tokens :]
            self.computed_tokens_host[new.row] = new.cached_tokens
        fields = [
            (new.row, new.cached_tokens, new.token_ids[-1], new.prompt_tokens, len(new.token_ids))
            for new in new_rows
        ]
        on_device = upload(np.array(fields, np.int64).T.copy(), self._device)
        (rows, cached, last), lengths = on_device.split([3, 2])
        self.computed_tokens[rows], self.last_tokens[rows] = cached, last
        self._lengths[:, rows] = lengths

    def sync_with_sampler(self, decode: pb.Decode) -> None:
        """On a stage that does not sample: takes the last tokens and positions from the router."""
        if decode.last_tokens:
            self.computed_tokens_host[list(decode.rows)] = list(decode.positions)
            columns = (
                np.array(c, np.int64) for c in (decode.rows, decode.last_tokens, decode.positions)
            )
            rows, tokens, positions = self.upload(*columns)
            self.last_tokens[rows], self.computed_tokens[rows] = tokens, positions

    def prepare_batch(self, step: pb.Step) -> ForwardBatch:
        """The step's forward batch. Call it once a step: it consumes the prefilled tokens."""
        prefilling, chunk_counts, decoding = (
            np.array(column, np.int64)
            for column in (step.prefill.rows, step.prefill.token_counts, step.decode.rows)
        )
        if len(prefilling) and step.decode.extra_passes:
            raise ValueError("a step with a prefill cannot repeat")
        drafts = step.decode.draft_tokens if len(decoding) else 0
        rows = np.concatenate([prefilling, decoding])
        counts = np.concatenate([chunk_counts, np.full_like(decoding, not drafts)])
        samples = np.ones(len(rows), bool)
        chunks = [np.empty(0, np.int64)]
        for index, row in enumerate(prefilling.tolist()):
            count, left = chunk_counts[index], self._uncomputed[row]
            if not 0 < count <= len(left):
                raise ValueError(f"row {row} does not have {count} tokens left to prefill")
            chunks.append(left[:count])
            self._uncomputed[row] = left[count:]
            samples[index] = count == len(left)
        shared = [
            SharedPrefix(np.array(prefix.row_indices, np.int64), prefix.page_count * PAGE_TOKENS)
            for prefix in step.decode.shared_prefixes
        ]
        chunk_ids = np.concatenate(chunks)
        return ForwardBatch(
            decoding,
            shared,
            prefilling,
            chunk_counts,
            chunk_ids,
            rows,
            counts,
            samples,
            None,
            drafts,
        )

    def token_columns_of(self, batch: ForwardBatch, size: int) -> Ints:
        """The batch's tokens on the host, padded to [token_columns, size], for `tokens`."""
        decoding, counts = batch.decoding, batch.chunk_counts
        shifts = self.computed_tokens_host[batch.prefilling] - (counts.cumsum() - counts)
        fields = np.empty((self.token_columns, size), np.int64)
        fields.T[:] = self._padding
        decoded, chunks = np.split(fields[:, : batch.token_count], [batch.decode_tokens], axis=1)
        if batch.draft_tokens:
            indices, offsets = np.indices((len(decoding), 1 + batch.draft_tokens)).reshape(2, -1)
            drafts = _FIRST_DRAFT - (indices * MAX_DRAFT_TOKENS + offsets - 1)
            decoded[_OF_TEXT] = np.where(offsets, drafts, LAST_SAMPLED), offsets, decoding[indices]
        else:
            decoded[_ID], decoded[_ROW] = LAST_SAMPLED, decoding
        chunks[_ID], chunks[_ROW] = batch.chunk_ids, batch.prefilling.repeat(counts)
        chunks[_POSITION] = np.arange(counts.sum()) + shifts.repeat(counts)
        if batch.images:
            chunks[_OF_IMAGES] = batch.images.columns
        return fields

    def tokens(self, fields: Tensor, *, has_drafts: bool = False) -> InputTokens:
        """The model's input, from `token_columns_of` on the device."""
        ids, positions, rows = fields[_OF_TEXT]
        decodes = ids == LAST_SAMPLED
        ids = torch.where(decodes, self.last_tokens[rows], ids)
        positions = torch.where(decodes, self.computed_tokens[rows], positions)
        if has_drafts:
            is_draft = ids <= _FIRST_DRAFT
            positions = positions + self.computed_tokens[rows] * is_draft
            drafts = self.drafts.flatten()[(_FIRST_DRAFT - ids).clamp_(min=0)]
            ids = torch.where(is_draft, drafts, ids)
        if (features := self._image_features) is None:
            return self.tokens_at(ids, positions, rows)
        of_images = fields[_OF_IMAGES]
        images = ImageInputs(features, of_images[0], of_images[1:])
        return replace(self.tokens_at(ids, positions, rows), images=images)

    def tokens_at(self, ids: Tensor, positions: Tensor, rows: Tensor) -> InputTokens:
        by_row = (self._page_tables, self._lengths, self.adapter_slots, self._row_rope)
        return InputTokens(ids, positions, rows, *by_row)

    def last_sampled(self, rows: Tensor) -> InputTokens:
        """The tokens to decode, with nothing from the host."""
        return self.tokens_at(self.last_tokens[rows], self.computed_tokens[rows], rows)

    def sequences(
        self,
        rows: Ints,
        counts: Ints,
        rows_on_device: Tensor,
        query_starts: Tensor,
        shared: Sequence[SharedPrefix] = (),
        last_seen: Ints | None = None,
    ) -> list[SequenceBatch]:
        """What attention is planned from, for each cache group."""
        on_device = (self.computed_tokens, rows_on_device, query_starts)
        on_host = (counts, self.computed_tokens_host[rows] + counts, shared)
        seen = None if last_seen is None else upload(last_seen, self._device)
        return [SequenceBatch(table, *on_device, *on_host, seen) for table in self._page_tables]

    def advance(self, rows: Ints, counts: Ints) -> None:
        self.computed_tokens_host[rows] += counts
        self.computed_tokens.index_add_(0, *self.upload(rows, counts))

    def upload(self, *columns: Ints) -> tuple[Tensor, ...]:
        """Send arrays of one length in one copy."""
        return upload(np.stack(columns), self._device).unbind()


class PaddedRows:
    """A graph's rows on the device, padded to its `size`, with `width` tokens each."""

    def __init__(self, input_batch: InputBatch, size: int, width: int) -> None:
        device = input_batch.last_tokens.device
        self.size, self.width, self._padding_row = size, width, input_batch.padding_row
        self._buffer = StaticBuffer(size * (2 + width), torch.int64, device)
        # `advances` is 1 for a real row, and 0 for padding.
        self.rows, self.advances, self.token_rows = self._buffer.tensor.split(
            [size, size, size * width]
        )

    def write(self, rows: Ints) -> Ints:
        """Returns them with their padding."""
        padded = np.full(self.size, self._padding_row)
        padded[: len(rows)] = rows
        advances = np.arange(self.size) < len(rows)
        self._buffer.write(np.concatenate([padded, advances, padded.repeat(self.width)]))
        return padded
