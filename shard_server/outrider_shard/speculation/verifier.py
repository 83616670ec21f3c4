"""Runs the target model on draft tokens, in a graph."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_shard.batch.input_batch import Ints, PaddedRows
from outrider_shard.forward.forward_pass import ForwardPass
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput


class VerifiedDrafts(NamedTuple):
    """The target model's pass over each row's last token and its drafts. No row has advanced."""

    hidden: Tensor  # [rows * (1 + count), hidden_size]
    drafts: Tensor  # [rows, count], a view of `InputBatch.drafts`
    rows: Tensor
    advances: Tensor  # [rows]: 1, or 0 for padding
    attention: AttentionMetadata  # for `commit`
    is_static: bool  # every pass of this shape has the same tensors, so graphs may read them


class VerifyGraph:
    """For `size` rows with `count` drafts each, and no prompts."""

    def __init__(self, target: ForwardPass, size: int, count: int, recorder: GraphRecorder) -> None:
        self._input_batch = input_batch = target.input_batch
        self._padded = padded = PaddedRows(input_batch, size, 1 + count)
        self._attention = attention = target.model.backend.decode(size, 1 + count)
        self._query_starts = torch.arange(size + 1, device=target.model.device) * (1 + count)
        drafts = input_batch.drafts[:size, :count]

        def forward() -> Tensor:
            ids, positions = input_batch.ops.tokens_to_verify(
                input_batch.state, padded.rows, drafts
            )
            tokens = input_batch.tokens_at(ids, positions, padded.token_rows)
            return target.run_model(ModelInput(tokens, [(slice(len(ids)), attention)]))

        self._plan(np.empty(0, np.int64))
        self._replay, hidden = recorder.capture(forward)
        self.output = VerifiedDrafts(hidden, drafts, padded.rows, padded.advances, attention, True)

    def run(self, rows: Ints) -> VerifiedDrafts:
        self._plan(rows)
        self._replay()
        return self.output

    def _plan(self, rows: Ints) -> None:
        padded = self._padded.write(rows)
        counts = np.full_like(padded, self._padded.width)
        on_device = (self._padded.rows, self._query_starts)
        self._attention.plan(self._input_batch.sequences(padded, counts, *on_device))
