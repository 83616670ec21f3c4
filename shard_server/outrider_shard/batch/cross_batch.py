"""The persistent batch of an encoder-decoder, whose rows also have an encoder's tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch, SharedPrefix
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.layers.cache_spec import CROSS_GROUP, pages_for


class CrossInputBatch(InputBatch):
    """A row without an input, such as the padding, attends to one slot of the scratch page."""

    def __init__(
        self,
        max_rows: int,
        max_row_pages: int,
        scratch_pages: Sequence[int],
        device: torch.device,
        max_encoder_tokens: int,
    ) -> None:
        super().__init__(max_rows, max_row_pages, scratch_pages, device)
        self._scratch_page = scratch_pages[CROSS_GROUP]
        self._page_tables[CROSS_GROUP] = self._page_tables[CROSS_GROUP].new_full(
            (max_rows + 1, pages_for(max_encoder_tokens)), self._scratch_page
        )
        self._key_counts = np.ones(max_rows + 1, np.int64)
        self._last_keys = torch.zeros_like(self.computed_tokens)

    def apply(self, step: pb.Step) -> None:
        if step.new_rows:
            rows, counts = np.array([(new.row, new.encoder_tokens) for new in step.new_rows]).T
            self._key_counts[rows] = counts = np.maximum(counts, 1)
            on_device, last_keys = self.upload(rows, counts - 1)
            self._last_keys[on_device] = last_keys
            self._page_tables[CROSS_GROUP].index_fill_(0, on_device, self._scratch_page)
        super().apply(step)

    def sequences(
        self,
        rows: Ints,
        counts: Ints,
        rows_on_device: Tensor,
        query_starts: Tensor,
        shared: Sequence[SharedPrefix] = (),
        last_seen: Ints | None = None,
    ) -> list[SequenceBatch]:
        by_group = super().sequences(rows, counts, rows_on_device, query_starts, shared, last_seen)
        by_group[CROSS_GROUP] = replace(
            by_group[CROSS_GROUP],
            computed_tokens=self._last_keys,
            kv_counts=self._key_counts[rows],
            shared=(),
        )
        return by_group
