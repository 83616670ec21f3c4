"""Tokens that a grammar forces, as drafts. They are verified like any others."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_shard.batch.input_batch import ForwardBatch
from outrider_shard.batch.output import NO_TOKEN
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.sampler import Sampler


class ForcedTokens:
    """Those of one pass's decoding rows.

    The first `replace` waits for the pass before, so queue the drafter's work first.
    """

    def __init__(self, model: LoadedModel, sampler: Sampler, batch: ForwardBatch) -> None:
        self._model = model
        self._sampler = sampler
        self._batch = batch

    def replace(self, drafts: Tensor, first: int = 0) -> None:
        """Overwrites drafts with forced tokens. `drafts` has each row's from `first` on."""
        if self._token_ids is not None:
            forced = self._token_ids[:, first : first + drafts.shape[1]]
            drafts.copy_(torch.where(forced == NO_TOKEN, drafts, forced))

    @cached_property
    def _token_ids(self) -> Tensor | None:
        rows, count, ranks = self._batch.decoding, self._batch.draft_tokens, self._model.ranks
        by_row = self._sampler.forced_tokens(rows)
        if ranks.tp_size == 1 and not any(by_row):
            return None
        token_ids = np.full((len(rows), count), NO_TOKEN, np.int64)
        for padded, forced in zip(token_ids, by_row, strict=True):
            padded[: len(forced)] = forced[:count]
        # A rank may reach a limit of the parser alone, and all must verify the same drafts.
        return ranks.broadcast(upload(token_ids, self._model.device))
