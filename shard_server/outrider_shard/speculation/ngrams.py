"""N-gram speculation (prompt lookup): drafts repeat what followed the row's last tokens before."""

import weakref
from typing import NamedTuple

import numpy as np
from torch import Tensor

from outrider_kernels.ngrams import ngram_lookup_for, replace_long_matches_for
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints, PaddedRows
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.model import LoadedModel, ModelOutput
from outrider_shard.speculation.drafter import CapturedDrafter, Proposer


class NgramDrafter(CapturedDrafter):
    """Updates `history` for every row. The sampler does so for some, with the same tokens."""

    def __init__(self, model: LoadedModel, input_batch: InputBatch, history: Tensor) -> None:
        super().__init__(input_batch)
        self._history = history
        self._lookup = ngram_lookup_for(model.device, model.backend.fast_paths)
        self._replace = replace_long_matches_for(model.device, model.backend.fast_paths)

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
        tokens = self._input_batch.last_sampled(rows)
        self._history[rows, tokens.positions] = tokens.ids.int()
        return self._lookup(self._history, self._input_batch.computed_tokens, rows, count)

    def replace_long_matches(self, rows: Tensor, drafts: Tensor) -> Tensor:
        """`drafts`, except for rows that are copying earlier text, in `InputBatch.drafts`."""
        batch = self._input_batch
        out = batch.drafts[: len(drafts), : drafts.shape[1]]
        self._replace(self._history, batch.computed_tokens, batch.last_tokens, rows, drafts, out)
        return out


class _NgramProposer(NamedTuple):
    drafter: NgramDrafter
    padded: PaddedRows
    draft_count: int

    def plan(self, rows: Ints) -> None:
        self.padded.write(rows)

    def __call__(self) -> Tensor:
        return self.drafter.drafts(self.padded.rows, self.draft_count)
