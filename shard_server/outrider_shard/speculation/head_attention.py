"""Plans a draft head's attention, at positions that only the device knows.

No pass of a head writes beyond the last draft's position, nor before its row's own first.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import FusedRopeAttention
from outrider_shard.batch.input_batch import InputBatch, Ints, PaddedRows
from outrider_shard.layers.cache_spec import CacheSpec
from outrider_shard.layers.model_input import AttentionMetadata
from outrider_shard.speculation.head_cache import HeadCache

# From the number of sequences and each one's queries.
NewAttention = Callable[[int, int], AttentionMetadata]


class _Sequences:
    """Sequences of equally many queries, whose positions are not those of `InputBatch`."""

    def __init__(self, input_batch: InputBatch, rows: Tensor, queries: int) -> None:
        self._input_batch, self._rows, self._queries = input_batch, rows, queries
        self._query_starts = torch.arange(len(rows) + 1, device=rows.device) * queries
        self.positions = torch.zeros_like(input_batch.computed_tokens)  # of each row's first query

    def plan(self, attention: AttentionMetadata, rows: Ints, positions: Ints) -> None:
        counts = np.full_like(rows, self._queries)
        by_group = self._input_batch.sequences(rows, counts, self._rows, self._query_starts)
        own: dict[str, Any] = {"computed_tokens": self.positions, "kv_counts": positions + counts}
        attention.plan([replace(sequences, **own) for sequences in by_group])


class StepAttention:
    """For passes over one token a row, from the position before the row's last token."""

    def __init__(
        self,
        new: NewAttention,
        input_batch: InputBatch,
        cache: HeadCache,
        padded: PaddedRows,
        *,
        advances: bool,
        plans: int,
    ) -> None:
        """One plan serves all steps, unless the back end needs exact lengths on the host."""
        self._input_batch, self._cache, self._rows = input_batch, cache, padded.rows
        self._advances = advances
        self._sequences = _Sequences(input_batch, padded.rows, 1)
        self._plans = [new(padded.size, 1) for _ in range(plans)]

    def plan(self, rows: Ints) -> None:
        before = self._input_batch.computed_tokens_host[rows] - 1
        positions = np.maximum(before, self._cache.first_positions_host[rows])
        for index, attention in enumerate(self._plans):
            self._sequences.plan(attention, rows, positions + index)

    def step(self, index: int, by_step: Tensor) -> tuple[Tensor, AttentionMetadata]:
        """The rows' positions in that step, and its attention. It can be captured.

        by_step: `DraftInputs.step_positions`.
        """
        positions = by_step[index if self._advances else 0]
        if index == 0 or self._advances:
            self._sequences.positions.index_copy_(0, self._rows, positions)
        return positions, self._plans[index % len(self._plans)]


class BlockAttention:
    """For one pass over each row's last token and the places of its drafts.

    In a `bidirectional` layer each token is a sequence, whose query stands at the block's end. So
    the decode kernels serve it, with no mask of their own.
    """

    def __init__(
        self,
        new: NewAttention,
        input_batch: InputBatch,
        padded: PaddedRows,
        bidirectional: Collection[CacheSpec],
    ) -> None:
        self._input_batch, self._width = input_batch, padded.width
        self._by_row = _Sequences(input_batch, padded.rows, padded.width)
        self._by_token = _Sequences(input_batch, padded.token_rows, 1)
        by_row, groups = new(padded.size, padded.width)
        by_token, _ = new(padded.size * padded.width, 1)
        causal = {spec: kernel for spec, kernel in by_row.items() if spec not in bidirectional}
        others = {spec: _unfused(by_token[spec]) for spec in bidirectional}
        self._causal = AttentionMetadata(causal, groups)
        self._bidirectional = AttentionMetadata(others, groups)
        self._all = AttentionMetadata(causal | others, groups)

    def plan(self, rows: Ints) -> None:
        positions, width = self._input_batch.computed_tokens_host[rows], self._width
        self._by_row.plan(self._causal, rows, positions)
        ends = positions + width - 1
        self._by_token.plan(self._bidirectional, rows.repeat(width), ends.repeat(width))

    def block(self) -> AttentionMetadata:
        """It can be captured."""
        self._by_row.positions.copy_(self._input_batch.computed_tokens)
        torch.add(self._by_row.positions, self._width - 1, out=self._by_token.positions)
        return self._all


class _Unfused:
    def __init__(self, kernel: Any) -> None:
        self.plan, self._run = kernel.plan, kernel.run

    def run(self, queries: Tensor, *others: Tensor | None) -> None:
        # With dependent launch it loads earlier keys at once, and the block's are still being
        # written. It cannot start before this copy, which waits for them.
        self._run(queries.clone(), *others)


def _unfused(kernel: Any) -> Any:
    """Fused RoPE would write a token's KV at its query's position."""
    return _Unfused(kernel) if isinstance(kernel, FusedRopeAttention) else kernel
