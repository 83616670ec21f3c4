"""Structured output: masks the tokens that a row's grammar does not allow."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledRows

_CACHED_GRAMMARS = 64
_QUICK_COMPILE_SECONDS = 0.02
# Sets of tokens that a mask takes in whole, without a walk through them. Beside llguidance's own
# there are shorter ones, for a string that is near its maxLength.
_STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_STRING_CHARACTER}{{1,{length}}}" for length in (2, 4, 6, 8, 10, 15, 30)),
    f"{_STRING_CHARACTER}+",
]


class _RowState(NamedTuple):
    matcher: Future[LLMatcher]  # it has seen all of the output but the last token
    prompt_tokens: int


class GrammarProcessor(LogitsProcessor[_RowState]):
    """Applies llguidance's masks, which the host computes during the forward pass."""

    reads_last_tokens = True

    def __init__(self, vocabulary: pb.GrammarVocabulary) -> None:
        eos_ids = list(vocabulary.eos_token_ids)
        self._tokenizer = LLTokenizer(
            vocabulary.tokenizer_json, vocabulary.vocab_size, eos_ids, _SLICES
        )
        self._executor = LLExecutor()
        self._starters = ThreadPoolExecutor(4, "grammar")
        self.compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)  # for any thread to call

    def new_state(self, new: pb.NewRow) -> _RowState | None:
        if not new.sampling.grammar:
            return None
        earlier_output = new.token_ids[new.prompt_tokens : -1]
        matcher = self._starters.submit(self._start, new.sampling.grammar, earlier_output)
        return _RowState(matcher, new.prompt_tokens)

    def __call__(self, logits: Tensor, states: Sequence[_RowState], rows: SampledRows) -> Tensor:
        matchers = [(state.matcher.result(), index) for index, state in enumerate(states)]
        lengths, last_tokens = rows.lengths.tolist(), rows.last_tokens()
        for matcher, index in matchers:
            if lengths[index] > states[index].prompt_tokens and not matcher.is_stopped():
                matcher.consume_token(last_tokens[index])
        shape = (len(states), -(-self._tokenizer.vocab_size // 32))
        masks = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        fill_next_token_bitmask_par(self._executor, matchers, masks.numpy())
        for matcher, index in matchers:
            if matcher.is_error():
                masks[index] = -1
                cause = matcher.get_error().partition("\n")[0]
                reason = f"the grammar cannot be followed any further: {cause}"
                rows.output.fail_row(int(rows.indices[index]), reason)

        packed = masks.to(rows.device, non_blocking=logits.is_cuda).view(torch.uint8)
        bits = torch.arange(8, dtype=torch.uint8, device=rows.device)
        allowed = ((packed[:, :, None] >> bits) & 1).view(torch.bool).flatten(1)
        return torch.where(allowed[:, : logits.shape[1]], logits, -torch.inf)

    def _start(self, grammar: str, earlier_output: list[int]) -> LLMatcher:
        # Copies share one lexer and its lock, so their masks cannot be computed side by side.
        # A row gets a matcher of its own, unless compiling one would hold up its step.
        original, seconds = self.compiled(grammar)
        quick = seconds < _QUICK_COMPILE_SECONDS
        matcher = self._compile(grammar)[0] if quick else original.deep_copy()
        if earlier_output:
            matcher.consume_tokens(earlier_output)
        return matcher

    def _compile(self, grammar: str) -> tuple[LLMatcher, float]:
        """The matcher, and the seconds that compiling it took."""
        start = time.thread_time()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest
        return matcher, time.thread_time() - start
