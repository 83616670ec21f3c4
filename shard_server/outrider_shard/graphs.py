"""The forward pass of a decode step, captured as CUDA graphs for a few batch sizes."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.transfer import stage
from outrider_shard.layers.context import Batch
from outrider_shard.models.loading import Model
from outrider_shard.rows import Ints, RowTable


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    attention: Attention
    hidden: Tensor


class DecodeGraphs:
    def __init__(
        self, model: Model, table: RowTable, caches: Sequence[Tensor], sizes: Iterable[int]
    ) -> None:
        self._model = model
        self._table = table
        self._caches = caches
        self._sizes = sorted(sizes)
        self.max_rows = max(self._sizes, default=0)
        self._rows = torch.zeros(self.max_rows, dtype=torch.int64, device=model.device)
        self._query_starts = torch.arange(self.max_rows + 1, device=model.device)
        self._captured: dict[int, _Captured] = {}
        pool = None
        for size in reversed(self._sizes):  # the smaller ones reuse the largest one's memory
            self._captured[size] = self._capture(size, pool)
            pool = self._captured[size].graph.pool()

    def __call__(self, rows: Ints) -> Tensor:
        """The rows' hidden states, valid until the next call."""
        size = self._sizes[bisect_left(self._sizes, len(rows))]
        graph, attention, hidden = self._captured[size]
        self._prepare(rows, size, attention)
        graph.replay()
        return hidden[: len(rows)]

    def _prepare(self, rows: Ints, size: int, attention: Attention) -> None:
        padded = np.full(size, self._table.padding_row)
        padded[: len(rows)] = rows
        self._rows[:size].copy_(stage(padded, self._model.device), non_blocking=True)
        attention.plan(
            self._table.sequences(
                padded, np.ones_like(padded), self._rows[:size], self._query_starts[: size + 1]
            )
        )

    def _capture(self, size: int, pool: "torch.cuda._POOL_HANDLE | None") -> _Captured:
        attention = self._model.backend.decode(graph_rows=size)
        self._prepare(np.empty(0, np.int64), size, attention)

        def forward() -> Tensor:
            batch = Batch(self._table.last_sampled(self._rows[:size]), [(slice(size), attention)])
            return self._model.decoder(batch, self._caches)

        forward()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool):
            hidden = forward()
        return _Captured(graph, attention, hidden)
