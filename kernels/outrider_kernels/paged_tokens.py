"""Where the tokens of a forward pass belong, for kernels that need no plan from the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class PagedTokens(NamedTuple):
    """A sequence's tokens lie side by side, in order. A graph's padding is all at position 0."""

    page_table: Tensor  # [all rows, pages], int32
    rows: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    page_tokens: int

    def part(self, span: slice) -> "PagedTokens":
        return self._replace(rows=self.rows[span], positions=self.positions[span])

    def one_by_one(self) -> Iterator[tuple[slice, "PagedTokens"]]:
        """PyTorch's rounding depends on a tensor's size, so its ops are batch-invariant only so."""
        spans = (slice(token, token + 1) for token in range(len(self.rows)))
        return ((span, self.part(span)) for span in spans)

    def sequences(self) -> Iterator[tuple[slice, range, Tensor]]:
        """Each one's tokens, their positions, and its pages up to the last of them. It syncs."""
        start = 0
        rows, counts = torch.unique_consecutive(self.rows, return_counts=True)
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            first = int(self.positions[start])
            pages = self.page_table[row, : -(-(first + count) // self.page_tokens)]
            yield slice(start, start + count), range(first, first + count), pages.long()
            start += count
