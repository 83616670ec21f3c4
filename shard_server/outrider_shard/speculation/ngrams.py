"""N-gram speculation (prompt lookup): drafts repeat what followed the row's last tokens before."""

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.ngrams import ngram_lookup_for
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch
from outrider_shard.models.model import LoadedModel
from outrider_shard.speculation.drafter import Drafter


class NgramDrafter(Drafter):
    """Updates `history` for every row. The sampler does so for some, with the same tokens."""

    def __init__(self, model: LoadedModel, input_batch: InputBatch, history: Tensor) -> None:
        self._input_batch = input_batch
        self._history = history
        self._continuation = ngram_lookup_for(model.device, model.backend.fast_paths)
        self._offsets = torch.arange(1, 1 + model.draft_tokens, device=model.device)

    def apply(self, step: pb.Step) -> None:
        for new in step.new_rows:
            token_ids = upload(np.array(new.token_ids, np.int32), self._history.device)
            self._history[new.row, : len(token_ids)] = token_ids

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        if len(batch.decoding):
            self._write_last_tokens(upload(batch.decoding, self._history.device))

    def drafts(self, rows: Tensor, count: int) -> Tensor:
        positions = self._write_last_tokens(rows)
        drafts = self._continuation(self._history, self._input_batch.computed_tokens, rows, count)
        # Those that are accepted stay.
        self._history[rows[:, None], positions[:, None] + self._offsets[:count]] = drafts.int()
        return drafts

    def _write_last_tokens(self, rows: Tensor) -> Tensor:
        tokens = self._input_batch.last_sampled(rows)
        self._history[rows, tokens.positions] = tokens.ids.int()
        return tokens.positions
