"""Leaves only the tokens that a row's grammar allows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import Processor, Rows

_KEPT_GRAMMARS = 64


class _Constrained(NamedTuple):
    matcher: LLMatcher  # it has seen all of the output but the last token
    prompt_tokens: int


class Grammars(Processor[_Constrained]):
    """Masks are computed on the host's cores while the device runs the forward pass."""

    reads_last_tokens = True

    def __init__(self, vocabulary: pb.GrammarVocabulary) -> None:
        self._tokenizer = LLTokenizer(
            vocabulary.tokenizer_json, vocabulary.vocab_size, list(vocabulary.eos_token_ids)
        )
        self._executor = LLExecutor()
        self.compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)  # for any thread to call

    def admit(self, new: pb.NewRow) -> _Constrained | None:
        if not new.sampling.grammar:
            return None
        matcher = self.compiled(new.sampling.grammar).deep_copy()
        if earlier_output := new.token_ids[new.prompt_tokens : -1]:
            matcher.consume_tokens(earlier_output)
        return _Constrained(matcher, new.prompt_tokens)

    def __call__(self, logits: Tensor, states: Sequence[_Constrained], rows: Rows) -> Tensor:
        for state, length, last in zip(states, rows.lengths, rows.last_tokens(), strict=True):
            if length > state.prompt_tokens and not state.matcher.is_stopped():
                state.matcher.consume_token(last)
        masks = np.empty((len(states), -(-self._tokenizer.vocab_size // 32)), np.int32)
        matchers = [(state.matcher, index) for index, state in enumerate(states)]
        fill_next_token_bitmask_par(self._executor, matchers, masks)
        for matcher, index in matchers:
            if matcher.is_error():
                masks[index] = -1
                cause = matcher.get_error().partition("\n")[0]
                notes = rows.outcome.result.notes[int(rows.places[index])]
                notes.error = f"the grammar cannot be followed any further: {cause}"

        bits = torch.arange(8, dtype=torch.uint8, device=rows.device)
        forbidden = (upload(~masks.view(np.uint8), rows.device)[:, :, None] >> bits) & 1
        forbidden = forbidden.flatten(1)[:, : logits.shape[1]].view(torch.bool)
        return logits.masked_fill_(forbidden, -torch.inf)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit its work
        return matcher
