"""Processors that forbid tokens by lists: `allowed_token_ids` and `bad_words`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledRows


class AllowedTokens(LogitsProcessor[Tensor]):
    """Leaves only the tokens that a row lists."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_state(self, new: pb.NewRow) -> Tensor | None:
        allowed = new.sampling.allowed_token_ids
        return upload(np.array(allowed, np.int64), self._device) if allowed else None

    def __call__(self, logits: Tensor, states: Sequence[Tensor], rows: SampledRows) -> Tensor:
        is_forbidden = torch.ones_like(logits, dtype=torch.bool)
        for row, allowed in zip(is_forbidden, states, strict=True):
            row.index_fill_(0, allowed, False)
        logits.masked_fill_(is_forbidden, -torch.inf)
        return _fail_dead_ends(logits, rows, "allowed_token_ids")


class _Bans:
    """One row's sequences, and its output."""

    def __init__(self, new: pb.NewRow) -> None:
        self.prompt_tokens = new.prompt_tokens
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for sequence in new.sampling.banned_sequences:
            *beginning, ending = sequence.ids
            self._endings[tuple(beginning)].append(ending)
        self._lengths = sorted(set(map(len, self._endings)))
        self.output = new.token_ids[new.prompt_tokens : -1]  # the last comes with the next call

    def next_tokens(self) -> list[int]:
        """Those that would complete a sequence."""
        end = len(self.output)
        tails = (tuple(self.output[end - length :]) for length in self._lengths if length <= end)
        return [token for tail in tails for token in self._endings.get(tail, ())]


class BadWords(LogitsProcessor[_Bans]):
    """The output never completes a banned sequence. The prompt is no part of a match."""

    reads_last_tokens = True

    def new_state(self, new: pb.NewRow) -> _Bans | None:
        return _Bans(new) if new.sampling.banned_sequences else None

    def __call__(self, logits: Tensor, states: Sequence[_Bans], rows: SampledRows) -> Tensor:
        banned = []
        for index, (bans, last) in enumerate(zip(states, rows.last_tokens(), strict=True)):
            if rows.lengths[index] > bans.prompt_tokens:
                bans.output.append(last)
            banned.append(np.array(bans.next_tokens(), np.int64) + index * logits.shape[1])
        logits.view(-1).index_fill_(0, upload(np.concatenate(banned), rows.device), -torch.inf)
        return _fail_dead_ends(logits, rows, "bad_words")


def _fail_dead_ends(logits: Tensor, rows: SampledRows, field: str) -> Tensor:
    reason = f"{field} leaves no token that the request's other constraints allow"
    rows.output.fail_rows_where(logits.amax(-1).isneginf(), rows.indices.tolist(), reason)
    return logits
