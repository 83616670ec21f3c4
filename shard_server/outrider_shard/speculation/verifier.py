"""Verifies draft tokens with the target model."""

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import StaticBuffer
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import NO_TOKEN
from outrider_shard.forward.forward_pass import ForwardPass
from outrider_shard.layers.model_input import AttentionMetadata, ModelInput
from outrider_shard.sampling.gumbel import GumbelSampler
from outrider_shard.speculation.drafter import Drafter


class Verifier:
    """One verification pass, for `size` rows with `count` drafts each.

    A row's tokens are its last one, and then its drafts. `forward` and `accept` can be captured.
    """

    drafts: Tensor  # [size, count], after `forward`

    def __init__(
        self,
        target: ForwardPass,
        drafter: Drafter,
        attention: AttentionMetadata,
        size: int,
        count: int,
    ) -> None:
        device, self._width = target.model.device, 1 + count
        self._target = target
        self._drafter = drafter
        self._attention = attention
        self._size = size
        # The rows, whether each advances (padding does not), and each token's row.
        self._inputs = StaticBuffer(size * (2 + self._width), torch.int64, device)
        self._rows, self._advances, self._token_rows = self._inputs.tensor.split(
            [size, size, size * self._width]
        )
        self._offsets = torch.arange(self._width, device=device)
        self._query_starts = torch.arange(size + 1, device=device) * self._width

    def plan(self, rows: Ints) -> None:
        input_batch = self._target.input_batch
        padded = np.full(self._size, input_batch.padding_row)
        padded[: len(rows)] = rows
        advances = np.arange(self._size) < len(rows)
        self._inputs.write(np.concatenate([padded, advances, padded.repeat(self._width)]))
        counts = np.full(self._size, self._width)
        self._attention.plan(input_batch.sequences(padded, counts, self._rows, self._query_starts))

    def forward(self) -> Tensor:
        """Every token's hidden state. It does not advance the rows."""
        target = self._target
        last = target.input_batch.last_sampled(self._rows)
        self.drafts = self._drafter.drafts(self._rows, self._width - 1)
        ids = torch.cat([last.ids[:, None], self.drafts], 1).flatten()
        self._positions = (last.positions[:, None] + self._offsets).flatten()
        tokens = target.input_batch.tokens_at(ids, self._positions, self._token_rows)
        batch = ModelInput(tokens, [(slice(len(ids)), self._attention)])
        return target.model.decoder(batch, target.caches).hidden

    def accept(self, hidden: Tensor, gumbel: GumbelSampler) -> Tensor:
        """Samples after every token, and advances each row as far as its drafts were right.

        Returns [size, 1 + count, 2], as `ModelRunnerOutput.add_tokens` takes it.
        """
        input_batch, logits = self._target.input_batch, self._target.model.decoder.head(hidden)
        token_ids, logprobs = (
            sampled.view(self._size, -1)
            for sampled in gumbel.at(logits, self._token_rows, self._positions + 1)
        )
        accepted = (token_ids[:, :-1] == self.drafts).cumprod(1).sum(1, keepdim=True)
        input_batch.last_tokens[self._rows] = token_ids.gather(1, accepted)[:, 0]
        input_batch.computed_tokens.index_add_(0, self._rows, (accepted[:, 0] + 1) * self._advances)
        kept = token_ids.float().masked_fill_(self._offsets > accepted, NO_TOKEN)
        return torch.stack([kept, logprobs], 2)
