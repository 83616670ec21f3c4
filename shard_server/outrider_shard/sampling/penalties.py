"""Logits processors that penalize repetition."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledRows

LONGEST_REPEAT = 32  # longer ones count as this long
_LARGEST_DRY_PENALTY = 1e20


class _Params(NamedTuple):
    repetition: float
    share: float
    frequency: float
    presence: float
    prompt_tokens: int


class Penalties(LogitsProcessor[_Params]):
    """Repetition, frequency and presence, from counts made on the device."""

    reads_history = True

    def __init__(self, *, counts_prompt: bool) -> None:
        """An encoder-decoder's prompt is a separate text, so `counts_prompt` is false there."""
        self._counts_prompt = counts_prompt

    def new_state(self, new: pb.NewRow) -> _Params | None:
        params = new.sampling
        strengths = (
            params.repetition_penalty or 1,
            params.tgi_frequency_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        return None if strengths == (1, 0, 0, 0) else _Params(*strengths, new.prompt_tokens)

    def __call__(self, logits: Tensor, states: Sequence[_Params], rows: SampledRows) -> Tensor:
        settings = upload(np.array(states, np.float32), rows.device)
        repetition, share, frequency, presence, prompt_tokens = settings.split(1, dim=1)
        tokens, real = rows.history()
        generated = real & (torch.arange(tokens.shape[1], device=rows.device) >= prompt_tokens)
        counted = real if self._counts_prompt else generated
        in_all = torch.zeros_like(logits).scatter_add_(1, tokens, counted.float())
        in_output = torch.zeros_like(logits).scatter_add_(1, tokens, generated.float())

        repeated = torch.where(logits < 0, logits * repetition, logits / repetition)
        logits = torch.where(in_all > 0, repeated, logits)
        logits.addcmul_(in_all, share / rows.column(rows.lengths), value=-1)
        logits.addcmul_(in_output, frequency, value=-1)
        return logits.addcmul_(in_output.sign_(), presence, value=-1)


class _DryRow(NamedTuple):
    settings: tuple[float, float, int, int]
    breaker_ids: Tensor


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
        return _DryRow(settings, upload(np.array(dry.breaker_ids, np.int64), self._device))

    def __call__(self, logits: Tensor, states: Sequence[_DryRow], rows: SampledRows) -> Tensor:
        settings = upload(np.array([state.settings for state in states], np.float32), rows.device)
        multiplier, base, allowed, window = settings.split(1, dim=1)
        owners = np.arange(len(states)).repeat([len(state.breaker_ids) for state in states])
        breaker_ids = torch.cat([state.breaker_ids for state in states])
        is_breaker = torch.zeros_like(logits, dtype=torch.bool)
        is_breaker.view(-1).index_fill_(
            0, upload(owners * logits.shape[1], rows.device) + breaker_ids, True
        )

        tokens, real = rows.history()
        lengths = rows.column(rows.lengths, np.int64)
        in_window = torch.arange(tokens.shape[1], device=rows.device) >= lengths - window
        usable = real & in_window & ~is_breaker.gather(1, tokens)
        repeats = _repeat_lengths(tokens.masked_fill(~usable, -1), lengths)
        # In float32, a CPU rounds a power by its place in the tensor.
        growth = (base.double() ** (repeats - allowed)).float()
        penalties = (multiplier * growth).clamp_(max=_LARGEST_DRY_PENALTY)
        penalties *= usable & (repeats >= allowed)
        return logits.sub_(torch.zeros_like(logits).scatter_reduce_(1, tokens, penalties, "amax"))


def _repeat_lengths(tokens: Tensor, lengths: Tensor) -> Tensor:
    """How many tokens just before each position equal the row's last ones. -1 never does."""
    padded = functional.pad(tokens, (LONGEST_REPEAT, 0), value=-1)
    ending = padded.gather(1, lengths + torch.arange(LONGEST_REPEAT, device=tokens.device))
    before = padded.unfold(1, LONGEST_REPEAT, 1)[:, :-1]  # [rows, positions, LONGEST_REPEAT]
    differs = before != ending.masked_fill(ending < 0, -2)[:, None]
    distances = torch.arange(1, LONGEST_REPEAT + 1, dtype=torch.uint8, device=tokens.device)
    return LONGEST_REPEAT - differs.view(torch.uint8).mul_(distances).amax(-1).long()
