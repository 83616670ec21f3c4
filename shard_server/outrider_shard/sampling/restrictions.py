"""Processors that forbid tokens by lists: `allowed_token_ids` and `bad_words`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledLines
from outrider_shard.sampling.host_tokens import Context


class AllowedTokens(LogitsProcessor[Tensor]):
    """Leaves only the tokens that a row lists."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_state(self, new: pb.NewRow) -> Tensor | None:
        allowed = new.sampling.allowed_token_ids
        return upload(np.array(allowed, np.int64), self._device) if allowed else None

    def __call__(self, logits: Tensor, states: Sequence[Tensor], lines: SampledLines) -> Tensor:
        is_forbidden = torch.ones_like(logits, dtype=torch.bool)
        for row, allowed in zip(is_forbidden, states, strict=True):
            row.index_fill_(0, allowed, False)
        logits.masked_fill_(is_forbidden, -torch.inf)
        return _fail_dead_ends(logits, lines, "allowed_token_ids")


class _Bans:
    """One row's sequences."""

    def __init__(self, new: pb.NewRow) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for sequence in new.sampling.banned_sequences:
            *beginning, ending = sequence.ids
            self._endings[tuple(beginning)].append(ending)
        self._lengths = sorted(set(map(len, self._endings)))

    def next_tokens(self, context: Context) -> list[int]:
        """Those that would complete a sequence."""
        recent = [*context.output[-1 - self._lengths[-1] :], *context.drafts]
        end = len(recent)
        tails = (tuple(recent[end - length :]) for length in self._lengths if length <= end)
        return [token for tail in tails for token in self._endings.get(tail, ())]


class BadWords(LogitsProcessor[_Bans]):
    """The output never completes a banned sequence. The prompt is no part of a match."""

    reads_host_tokens = True

    def new_state(self, new: pb.NewRow) -> _Bans | None:
        return _Bans(new) if new.sampling.banned_sequences else None

    def __call__(self, logits: Tensor, states: Sequence[_Bans], lines: SampledLines) -> Tensor:
        banned = [
            np.array(bans.next_tokens(context), np.int64) + line * logits.shape[1]
            for line, (bans, context) in enumerate(zip(states, lines.contexts(), strict=True))
        ]
        logits.view(-1).index_fill_(0, upload(np.concatenate(banned), lines.device), -torch.inf)
        return _fail_dead_ends(logits, lines, "bad_words")


def _fail_dead_ends(logits: Tensor, lines: SampledLines, field: str) -> Tensor:
    reason = f"{field} leaves no token that the request's other constraints allow"
    lines.report(lambda _, is_dead: reason if is_dead else None, logits.amax(-1).isneginf())
    return logits
