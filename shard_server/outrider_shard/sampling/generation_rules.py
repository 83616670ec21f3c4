"""What an encoder-decoder's generation_config.json asks of its output, as generate.proto has it."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.cpu.recording import call_whole
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import FINITE_MIN_LOGIT, TableProcessor, force_tokens
from outrider_shard.sampling.penalties import repeat_lengths

_NEVER = 0  # as a position: no token is sampled there


class _Settings(NamedTuple):
    """Positions count the prompt too. A row without the rules has zeros."""

    text_start: int
    last_position: int
    last_id: int
    earliest_end: int
    eos_id: int
    ngram_size: int


class GenerationRulesProcessor(TableProcessor):
    """No repeated n-gram, a minimum length, and a forced last token, which wins over both."""

    reads_history = True

    def __init__(self, history: Tensor, *, counts_prompt: bool) -> None:
        """`counts_prompt` if a row's prompt is the decoder's, and not the encoder's."""
        super().__init__(len(history), len(_Settings._fields), history.device)
        self._history = history
        self._counts_prompt = counts_prompt
        self._positions = torch.arange(history.shape[1], device=history.device)

    def new_state(self, new: pb.NewRow) -> _Settings | None:
        if not new.sampling.HasField("generation_rules"):
            return None
        rules, start = new.sampling.generation_rules, new.prompt_tokens
        return _Settings(
            0 if self._counts_prompt else start,
            start + rules.max_tokens - 1 if rules.HasField("forced_last_id") else _NEVER,
            rules.forced_last_id,
            start + rules.min_tokens,
            rules.eos_id,
            rules.no_repeat_ngram_size,
        )

    def __call__(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        call_whole(self._apply, logits, rows, lengths)

    def _apply(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> None:
        columns, lengths = self._table[rows].long().split(1, 1), lengths[:, None]
        text_start, last_position, last_id, earliest_end, eos_id, ngram_size = columns
        # A CUDA graph cannot know how long its rows will get.
        used = slice(None if logits.is_cuda else int(lengths.max()) + 1)
        positions = self._positions[used]
        is_text = (positions >= text_start) & (positions < lengths)
        tokens = self._history[rows, used].long().masked_fill_(~is_text, -1)
        repeats = is_text & (repeat_lengths(tokens, lengths) >= ngram_size - 1)
        banned = repeats & (ngram_size > 0)
        logits.scatter_add_(1, tokens.clamp_(0, logits.shape[1] - 1), banned * FINITE_MIN_LOGIT)
        is_early = lengths < earliest_end
        logits.scatter_add_(1, eos_id, is_early * FINITE_MIN_LOGIT)
        force_tokens(logits, last_id, (lengths == last_position) & (lengths != _NEVER))
