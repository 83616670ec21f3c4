"""Passes each row's logits through the processors that it uses, and draws its token."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.sampling import Draw, noise_key, sample_for
from outrider_kernels.transfer import Mark, download, upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.outcome import Outcome
from outrider_shard.rows import Ints, RowTable
from outrider_shard.sampling.base import Processor, Rows
from outrider_shard.sampling.biases import LogitBias, MinTokens, Watermark
from outrider_shard.sampling.grammar import Grammars
from outrider_shard.sampling.narrowing import MinP, TopK, TopP, TypicalP
from outrider_shard.sampling.penalties import Dry, Penalties
from outrider_shard.sampling.rankings import TopLogprobs

_ROWS_AT_ONCE = 128  # bounds the memory of sorts and counts


class Sampler:
    def __init__(
        self, table: RowTable, max_tokens: int, grammars: Grammars | None, device: torch.device
    ) -> None:
        in_order: list[Processor[Any] | None] = [
            *(Watermark(device), Penalties(), Dry(device), LogitBias(), MinTokens(), grammars),
            *(TopK(), TopP(), MinP(), TypicalP(), TopLogprobs()),
        ]
        # Each processor, with the states of the rows that use it.
        self._users: dict[Processor[Any], dict[int, Any]] = {p: {} for p in in_order if p}
        self._table = table
        self._device = device
        self._sample = sample_for(device)
        max_rows = len(table.last_tokens)
        self._temperatures = np.zeros(max_rows, np.float32)
        self._keys = np.zeros(max_rows, np.int64)
        # Kept up only for rows whose processors read it.
        self._history = torch.empty((max_rows, max_tokens + 1), dtype=torch.int32, device=device)
        self._last_tokens: Callable[[], Ints] = _not_asked_for

    def clear(self) -> None:
        for states in self._users.values():
            states.clear()

    def apply(self, step: pb.Step) -> None:
        """Call it after the table's `apply`, and before the forward pass is queued."""
        for states in self._users.values():
            for row in step.released_rows if states else ():
                states.pop(row, None)
        for new in step.new_rows:
            self._admit(new)
        self._last_tokens = _not_asked_for
        if any(states for p, states in self._users.items() if p.reads_last_tokens):
            self._last_tokens = self._fetch_last_tokens()

    def __call__(
        self, logits: Tensor, rows: Ints, places: Ints, positions: Tensor, outcome: Outcome
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and its logprob."""
        for processor, states in self._users.items():
            users = [i for i, row in enumerate(rows.tolist()) if row in states] if states else []
            for start in range(0, len(users), _ROWS_AT_ONCE):
                part = np.array(users[start : start + _ROWS_AT_ONCE])
                theirs = [states[row] for row in rows[part].tolist()]
                described = self._describe(rows[part], places[part], outcome)
                logits = logits.float()
                if len(part) == len(rows):
                    logits = processor(logits, theirs, described)
                else:
                    at = upload(part, self._device)
                    logits[at] = processor(logits[at], theirs, described)
        temperatures = upload(self._temperatures[rows], self._device)
        keys = upload(self._keys[rows], self._device)
        return self._sample(logits, Draw(temperatures, keys, positions))

    def record(self, rows: Tensor, positions: Tensor, token_ids: Tensor) -> None:
        if any(states for p, states in self._users.items() if p.reads_history):
            self._history[rows, positions] = token_ids.int()

    def _admit(self, new: pb.NewRow) -> None:
        self._temperatures[new.row] = new.sampling.temperature
        self._keys[new.row] = noise_key(new.sampling.seed, new.sampling.choice_index)
        needs_history = False
        for processor, states in self._users.items():
            if (state := processor.admit(new)) is not None:
                states[new.row] = state
                needs_history |= processor.reads_history
        if needs_history:
            token_ids = upload(np.array(new.token_ids, np.int32), self._device)
            self._history[new.row, : len(token_ids)] = token_ids

    def _fetch_last_tokens(self) -> Callable[[], Ints]:
        copy, copied = download(self._table.last_tokens), Mark(self._device)

        def wait() -> Ints:
            copied.wait()
            return copy.numpy()

        return wait

    def _describe(self, rows: Ints, places: Ints, outcome: Outcome) -> Rows:
        lengths = self._table.computed_on_host[rows]
        return Rows(rows, places, lengths, outcome, self._device, self._history, self._last_tokens)


def _not_asked_for() -> Ints:
    raise AssertionError("a processor that reads the last tokens must say so")
