"""Logits processors that penalize repetition."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.sampling import PenaltySettings, penalize
from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledLines, TableProcessor

LONGEST_REPEAT = 32  # longer ones count as this long
_LARGEST_DRY_PENALTY = 1e20


class Penalties(TableProcessor):
    """Repetition, frequency and presence, from counts made on the device."""

    reads_history = True

    def __init__(self, history: Tensor, *, counts_prompt: bool) -> None:
        """`counts_prompt` is false where a row's prompt is an encoder's, and so a separate text."""
        super().__init__(len(history), len(PenaltySettings._fields), history.device)
        self._history = history
        self._counts_prompt = counts_prompt

    def new_state(self, new: pb.NewRow) -> PenaltySettings | None:
        params = new.sampling
        strengths = (
            params.repetition_penalty or 1,
            params.tgi_frequency_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        if strengths == (1, 0, 0, 0):
            return None
        text_start = 0 if self._counts_prompt else new.prompt_tokens
        return PenaltySettings(*strengths, text_start, new.prompt_tokens)

    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        penalize(logits, rows, lengths, self._history, self._table)


@dataclass
class _DryRow:
    settings: tuple[float, float, int, int]
    breaker_ids: Tensor
    longest: int  # its length if every draft so far was accepted; only the device knows


class Dry(LogitsProcessor[_DryRow]):
    """The DRY penalty on tokens that would extend a repeat. generate.proto has the rule."""

    reads_history = True

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def new_state(self, new: pb.NewRow) -> _DryRow | None:
        if not new.sampling.HasField("dry"):
            return None
        dry = new.sampling.dry
        settings = (dry.multiplier, dry.base, dry.allowed_length, dry.window or 2**31)
        breaker_ids = upload(np.array(dry.breaker_ids, np.int64), self._device)
        return _DryRow(settings, breaker_ids, len(new.token_ids) - 1)

    def __call__(self, logits: Tensor, states: Sequence[_DryRow], lines: SampledLines) -> Tensor:
        settings = upload(np.array([state.settings for state in states], np.float32), lines.device)
        multiplier, base, allowed, window = settings.split(1, dim=1)
        owners = np.arange(len(states)).repeat([len(state.breaker_ids) for state in states])
        breaker_ids = torch.cat([state.breaker_ids for state in states])
        is_breaker = torch.zeros_like(logits, dtype=torch.bool)
        is_breaker.view(-1).index_fill_(
            0, upload(owners * logits.shape[1], lines.device) + breaker_ids, True
        )

        for state in states:
            state.longest += 1
        history = lines.history[:, : max(state.longest for state in states)]
        positions = torch.arange(history.shape[1], device=lines.device)
        lengths = lines.lengths[:, None]
        real = positions < lengths
        tokens = history[lines.rows].long() * real
        usable = real & (positions >= lengths - window) & ~is_breaker.gather(1, tokens)
        repeats = repeat_lengths(tokens.masked_fill(~usable, -1), lengths)
        # In float32, a CPU rounds a power by its place in the tensor.
        growth = (base.double() ** (repeats - allowed)).float()
        penalties = (multiplier * growth).clamp_(max=_LARGEST_DRY_PENALTY)
        penalties *= usable & (repeats >= allowed)
        return logits.sub_(torch.zeros_like(logits).scatter_reduce_(1, tokens, penalties, "amax"))


def repeat_lengths(tokens: Tensor, lengths: Tensor) -> Tensor:
    """How many tokens just before each position equal the row's last ones. -1 never does."""
    padded = functional.pad(tokens, (LONGEST_REPEAT, 0), value=-1)
    ending = padded.gather(1, lengths + torch.arange(LONGEST_REPEAT, device=tokens.device))
    before = padded.unfold(1, LONGEST_REPEAT, 1)[:, :-1]  # [rows, positions, LONGEST_REPEAT]
    differs = before != ending.masked_fill(ending < 0, -2)[:, None]
    distances = torch.arange(1, LONGEST_REPEAT + 1, dtype=torch.uint8, device=tokens.device)
    return LONGEST_REPEAT - differs.view(torch.uint8).mul_(distances).amax(-1).long()
