"""N-gram speculation (prompt lookup): drafts repeat what followed the row's last tokens before."""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.ngrams import ngram_lookup_for
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints, PaddedRows
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.model import LoadedModel, ModelOutput
from outrider_shard.speculation.drafter import CapturedDrafter, Proposer

LONG_MATCH = 8  # tokens


class NgramDrafter(CapturedDrafter):
    """Updates `history` for every row. The sampler does so for some, with the same tokens."""

    def __init__(self, model: LoadedModel, input_batch: InputBatch, history: Tensor) -> None:
        super().__init__(input_batch)
        self._history = history
        self._lookup = ngram_lookup_for(model.device, model.backend.fast_paths)
        self._recent = torch.arange(1, 1 + LONG_MATCH, device=model.device)

    def apply(self, step: pb.Step) -> None:
        for new in step.new_rows:
            token_ids = upload(np.array(new.token_ids, np.int32), self._history.device)
            self._history[new.row, : len(token_ids)] = token_ids

    def observe(self, batch: ModelInput, output: ModelOutput) -> None:
        tokens = batch.tokens  # a rejected draft is overwritten later
        self._history[tokens.rows, tokens.positions] = tokens.ids.int()

    def proposer(self, size: int, count: int, *, for_graph: bool) -> Proposer:
        return _NgramProposer(weakref.proxy(self), PaddedRows(self._input_batch, size, 1), count)

    def drafts(self, rows: Tensor, count: int) -> Tensor:
        self._write_last_tokens(rows)
        return self._lookup(self._history, self._input_batch.computed_tokens, rows, count)

    def replace_long_matches(self, rows: Tensor, drafts: Tensor) -> Tensor:
        """`drafts`, except for rows whose last `LONG_MATCH` tokens a lookup would have predicted.

        Such a row is copying earlier text, and gets the rest of that prediction.
        """
        positions = self._write_last_tokens(rows)
        earlier = (self._input_batch.computed_tokens - LONG_MATCH).clamp_(min=0)
        predicted = self._lookup(self._history, earlier, rows, LONG_MATCH + drafts.shape[1])
        recent = (earlier[rows][:, None] + self._recent).clamp_(max=self._history.shape[1] - 1)
        is_right = predicted[:, :LONG_MATCH] == self._history[rows[:, None], recent]
        copies = is_right.all(1) & (positions >= LONG_MATCH)
        return torch.where(copies[:, None], predicted[:, LONG_MATCH:], drafts)

    def _write_last_tokens(self, rows: Tensor) -> Tensor:
        tokens = self._input_batch.last_sampled(rows)
        self._history[rows, tokens.positions] = tokens.ids.int()
        return tokens.positions


class _NgramProposer(NamedTuple):
    drafter: NgramDrafter
    padded: PaddedRows
    draft_count: int

    def plan(self, rows: Ints) -> None:
        self.padded.write(rows)

    def __call__(self) -> Tensor:
        return self.drafter.drafts(self.padded.rows, self.draft_count)
