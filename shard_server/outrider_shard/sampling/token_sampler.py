"""The interface of whatever turns logits into tokens, with or without drafts."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from outrider_shard.batch.input_batch import InputBatch


class TokenSampler(ABC):
    """A token depends only on its logits, its row's settings and the tokens before it."""

    def __init__(self, input_batch: InputBatch) -> None:
        self._input_batch = input_batch

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Sample each row's next token, and make it its last.

        Returns [rows, 2] in float32, which holds any id exactly: the token and its logprob.
        """
        token_ids, logprobs = self.at(logits, rows, self._input_batch.computed_tokens[rows])
        self._input_batch.last_tokens[rows] = token_ids
        return torch.stack([token_ids.float(), logprobs], 1)

    def after_drafts(
        self, logits: Tensor, rows: Tensor, positions: Tensor, drafts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `at`, for [rows, 1 + count] positions, of which all but the last have `drafts`."""
        token_rows = rows[:, None].expand_as(positions).flatten()
        token_ids, logprobs = self.at(logits, token_rows, positions.flatten())
        return token_ids.view_as(positions), logprobs.view_as(positions)

    @abstractmethod
    def at(self, logits: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that these rows would sample at these positions, and their logprobs."""

    def keep(self, token_ids: Tensor) -> None:  # noqa: B027
        """Call it last, outside any graph: [rows, positions], with `NO_TOKEN` for the rejected."""
