"""Whisper's decoding rules, and its probability of no speech. generate.proto describes them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.cpu.recording import call_whole
from outrider_proto import generate_pb2 as pb
from outrider_shard.models.whisper_tokens import WhisperTokenIds
from outrider_shard.sampling.base import (
    LogitsProcessor,
    SampledLines,
    TableProcessor,
    force_tokens,
    log_softmax,
)


class _Settings(NamedTuple):
    """Positions count the prompt too. A row without the rules has zeros."""

    prefix_start: int  # a language that is detected stands just before
    text_start: int
    timestamps: bool
    is_sampled: bool
    first_id: int = 0  # of the prefix
    second_id: int = 0
    third_id: int = 0


class _Phase(IntEnum):
    """What a line may choose from, as far as no timestamp's value matters."""

    ANYTHING = 0
    LANGUAGE = 1
    TEXT = 2
    FIRST_TEXT = 3
    TEXT_OR_TIMESTAMP = 4
    FIRST_TIMESTAMP = 5
    END_OR_TIMESTAMP = 6  # after the timestamp that closes a segment


class WhisperRules(TableProcessor):
    """Forces the prefix, suppresses tokens, and keeps timestamps paired and in order."""

    reads_history = True

    def __init__(self, history: Tensor, tokens: WhisperTokenIds) -> None:
        super().__init__(len(history), len(_Settings._fields), history.device)
        self._history = history
        self._first_timestamp = tokens.no_timestamps + 1
        self._masks = _masks_by_phase(tokens).to(history.device)
        self._positions = torch.arange(history.shape[1], device=history.device)
        self._languages = torch.tensor(tokens.languages, device=history.device)
        self._timestamps = torch.arange(
            self._first_timestamp, tokens.vocab_size, device=history.device
        )

    def new_state(self, new: pb.NewRow) -> _Settings | None:
        if not new.sampling.HasField("whisper"):
            return None
        rules = new.sampling.whisper
        start = new.prompt_tokens + rules.detects_language
        end, is_sampled = start + len(rules.prefix_ids), new.sampling.temperature > 0
        return _Settings(start, end, rules.timestamps, is_sampled, *rules.prefix_ids)

    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        call_whole(self._apply, logits, rows, lengths)

    def _apply(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        settings, lengths = self._table[rows].long(), lengths[:, None]
        prefix_start, text_start, timestamps, is_sampled, prefix = settings.split_with_sizes(
            [1, 1, 1, 1, 3], 1
        )
        written = lengths - text_start  # negative within the prefix
        has_timestamps, detects = (timestamps > 0) & (written >= 0), lengths < prefix_start
        is_closed, earliest = self._timestamps_so_far(rows, text_start, lengths)

        phases = (_Phase.TEXT.value + 2 * timestamps + (written == 0)) * (text_start > 0)
        phases.masked_fill_(has_timestamps & is_closed, _Phase.END_OR_TIMESTAMP.value)
        phases.masked_fill_(detects, _Phase.LANGUAGE.value)
        logits += self._masks.index_select(0, phases[:, 0])

        likeliest = self._languages[logits.index_select(1, self._languages).argmax(1, keepdim=True)]
        given = prefix.gather(1, (lengths - prefix_start).clamp_(0, 2))
        is_forced = torch.where(detects, is_sampled > 0, written < 0)
        force_tokens(logits, torch.where(detects, likeliest, given), is_forced)

        text, times = logits[:, : self._first_timestamp], logits[:, self._first_timestamp :]
        times.masked_fill_(has_timestamps & (self._timestamps < earliest), -torch.inf)
        # A timestamp is due once all of them together are likelier than any other token.
        is_due = times.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)
        text += torch.where(has_timestamps & is_due, -torch.inf, 0.0)

    def _timestamps_so_far(
        self, rows: Tensor, text_start: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Whether the last token has closed a segment, and the lowest timestamp that may follow."""
        tokens = self._history[rows] * (
            (self._positions >= text_start) & (self._positions < lengths)
        )
        last_two = tokens.gather(1, (lengths - 1 - self._positions[:2]).clamp_(min=0))
        last, before = (last_two >= self._first_timestamp).split(1, 1)
        is_closed = last & ~before & (lengths - text_start > 1)
        # The next segment may open when the last one closed, but no segment is empty.
        earliest = tokens.amax(1, keepdim=True) + ~is_closed
        return is_closed, earliest.masked_fill_(last & ~is_closed, self._masks.shape[1])


class NoSpeechLogprob(LogitsProcessor[bool]):
    """Changes no logit. It comes first, to see the model's own, and only at a row's first token."""

    def __init__(self, tokens: WhisperTokenIds) -> None:
        self._token_id = tokens.no_speech

    def new_state(self, new: pb.NewRow) -> bool | None:
        has_output = len(new.token_ids) > new.prompt_tokens
        return True if new.sampling.HasField("whisper") and not has_output else None

    def __call__(self, logits: Tensor, states: Sequence[bool], lines: SampledLines) -> Tensor:
        def top(_: int, logprob: float) -> pb.TopLogprobs:
            return pb.TopLogprobs(token_ids=[self._token_id], logprobs=[logprob])

        lines.report(top, log_softmax(logits)[:, self._token_id].contiguous())
        return logits


def _masks_by_phase(tokens: WhisperTokenIds) -> Tensor:
    """[phases, vocabulary]: what to add to the logits."""
    banned = torch.zeros(len(_Phase), tokens.vocab_size, dtype=torch.bool)
    first_timestamp = tokens.no_timestamps + 1
    banned[_Phase.LANGUAGE] = True
    banned[_Phase.LANGUAGE, tokens.languages] = False
    banned[_Phase.TEXT :, tokens.suppressed] = True
    banned[_Phase.TEXT_OR_TIMESTAMP :, tokens.no_timestamps] = True
    for phase in (_Phase.FIRST_TEXT, _Phase.FIRST_TIMESTAMP):
        banned[phase, tokens.suppressed_first] = True
    banned[_Phase.FIRST_TIMESTAMP, :first_timestamp] = True
    if tokens.max_initial_timestamp_index is not None:
        too_late = first_timestamp + tokens.max_initial_timestamp_index + 1
        banned[_Phase.FIRST_TIMESTAMP, too_late:] = True
    banned[_Phase.END_OR_TIMESTAMP, : tokens.end_of_text] = True
    return torch.zeros(banned.shape, dtype=torch.float32).masked_fill_(banned, -torch.inf)
