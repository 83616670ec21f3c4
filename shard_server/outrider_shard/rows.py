"""What the shard knows of each running request, by row."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.attention import Sequences
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.context import Tokens
from outrider_shard.models.loading import PAGE_TOKENS

Ints = npt.NDArray[np.int64]


class RowTable:
    """Pages, positions and last tokens live on the device, so no step waits for the one before.

    One more row than asked for pads CUDA graphs. It stays at position 0 of `scratch_page`.
    """

    def __init__(
        self, max_rows: int, max_row_pages: int, scratch_page: int, device: torch.device
    ) -> None:
        self.padding_row = max_rows
        self.computed_tokens = torch.zeros(max_rows + 1, dtype=torch.int64, device=device)
        self.last_tokens = torch.zeros_like(self.computed_tokens)
        self._page_table = torch.full(
            (max_rows + 1, max_row_pages), scratch_page, dtype=torch.int32, device=device
        )
        self.computed_on_host = np.zeros(max_rows + 1, np.int64)
        self._uncomputed: dict[int, Ints] = {}  # of the tokens that a row came with
        self._device = device

    def clear(self) -> None:
        self._uncomputed.clear()

    def apply(self, step: pb.Step) -> None:
        """Make the step's changes to the rows."""
        for row in step.released_rows:
            self._uncomputed.pop(row, None)
        if step.new_rows:
            for new in step.new_rows:
                self._uncomputed[new.row] = np.array(new.token_ids[new.cached_tokens :], np.int64)
                self.computed_on_host[new.row] = new.cached_tokens
            rows = np.array([new.row for new in step.new_rows], np.int64)
            last = np.array([new.token_ids[-1] for new in step.new_rows], np.int64)
            rows_on_device, cached, last_on_device = self.upload(
                rows, self.computed_on_host[rows], last
            )
            self.computed_tokens[rows_on_device] = cached
            self.last_tokens[rows_on_device] = last_on_device
        for added in step.new_pages:
            if added.rows:
                columns = (np.array(c, np.int64) for c in (added.rows, added.indices, added.pages))
                rows_on_device, indices, pages = self.upload(*columns)
                self._page_table[rows_on_device, indices] = pages.int()

    def take_chunks(self, rows: Ints, counts: Ints) -> tuple[Tokens, npt.NDArray[np.bool_]]:
        """The rows' next tokens to prefill, and which rows then have none left."""
        chunks = []
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            if not 0 < count <= len(self._uncomputed[row]):
                raise ValueError(f"row {row} does not have {count} tokens left to prefill")
            chunks.append(self._uncomputed[row][:count])
            self._uncomputed[row] = self._uncomputed[row][count:]
        ends = np.array([len(self._uncomputed[row]) == 0 for row in rows.tolist()])
        shifts = self.computed_on_host[rows] - (counts.cumsum() - counts)
        ids, positions, token_rows = self.upload(
            np.concatenate(chunks),
            np.arange(counts.sum()) + shifts.repeat(counts),
            rows.repeat(counts),
        )
        return Tokens(ids, positions, self._slots(token_rows, positions)), ends

    def last_sampled(self, rows: Tensor) -> Tokens:
        """The tokens to decode. This reads only the device, so a graph can capture it."""
        positions = self.computed_tokens[rows]
        return Tokens(self.last_tokens[rows], positions, self._slots(rows, positions))

    def sequences(
        self, rows: Ints, counts: Ints, rows_on_device: Tensor, query_starts: Tensor
    ) -> Sequences:
        return Sequences(
            page_table=self._page_table,
            computed_tokens=self.computed_tokens,
            rows=rows_on_device,
            query_starts=query_starts,
            query_counts=counts,
            kv_counts=self.computed_on_host[rows] + counts,
        )

    def advance(self, rows: Ints, counts: Ints) -> None:
        self.computed_on_host[rows] += counts
        rows_on_device, counts_on_device = self.upload(rows, counts)
        self.computed_tokens.index_add_(0, rows_on_device, counts_on_device)

    def upload(self, *columns: Ints) -> tuple[Tensor, ...]:
        """Send arrays of one length in one copy."""
        return upload(np.stack(columns), self._device).unbind()

    def _slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        pages = self._page_table[rows, positions // PAGE_TOKENS]
        return torch.add(positions % PAGE_TOKENS, pages, alpha=PAGE_TOKENS)
