"""Structured output: masks the tokens that a row's grammar does not allow."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import numpy.typing as npt
import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.sampling.base import LogitsProcessor, SampledLines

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


@dataclass
class _RowState:
    matcher: Future[LLMatcher]
    seen_tokens: int  # of the output

    def after(self, output: Sequence[int]) -> LLMatcher:
        matcher = self.matcher.result()
        for token in output[self.seen_tokens :]:
            _consume(matcher, token)
        self.seen_tokens = len(output)
        return matcher


class GrammarProcessor(LogitsProcessor[_RowState]):
    """Applies llguidance's masks, which the host computes during the forward pass."""

    reads_host_tokens = True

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
        return _RowState(matcher, len(earlier_output))

    def forced_tokens(self, state: _RowState, output: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice. The masks force the same."""
        matcher = state.after(output)
        return [] if matcher.is_stopped() else matcher.compute_ff_tokens()

    def __call__(self, logits: Tensor, states: Sequence[_RowState], lines: SampledLines) -> Tensor:
        shape = (len(states), -(-self._tokenizer.vocab_size // 32))
        masks = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        if errors := self._fill_masks(masks.numpy(), states, lines):
            lines.report(errors.get)
        packed = masks.to(lines.device, non_blocking=logits.is_cuda).view(torch.uint8)
        bits = torch.arange(8, dtype=torch.uint8, device=lines.device)
        allowed = ((packed[:, :, None] >> bits) & 1).view(torch.bool).flatten(1)
        return torch.where(allowed[:, : logits.shape[1]], logits, -torch.inf)

    def _fill_masks(
        self, masks: npt.NDArray[np.int32], states: Sequence[_RowState], lines: SampledLines
    ) -> dict[int, str]:
        """Returns the errors, by line. After an error or a forbidden draft, all is allowed.

        Drafts go to a copy of the matcher: some grammars cannot roll back, and an error is final.
        """
        contexts, width, errors = lines.contexts(), lines.width, {}
        firsts = range(0, len(states), width)
        matchers = [(states[line].after(contexts[line].output), line) for line in firsts]
        while matchers:
            fill_next_token_bitmask_par(self._executor, matchers, masks)
            computed, matchers = matchers, []
            for matcher, line in computed:
                left = -(line + 1) % width
                if matcher.is_error():
                    masks[line : line + 1 + left] = -1
                    cause = matcher.get_error().partition("\n")[0]
                    errors[line] = f"the grammar cannot be followed any further: {cause}"
                elif left:
                    draft = contexts[line + 1].last_token
                    if masks[line, draft // 32] >> draft % 32 & 1:
                        ahead = matcher if line % width else matcher.deep_copy()
                        matchers.append((_consume(ahead, draft), line + 1))
                    else:
                        masks[line + 1 : line + 1 + left] = -1
        return errors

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


def _consume(matcher: LLMatcher, token: int) -> LLMatcher:
    if not matcher.is_stopped():
        matcher.consume_token(token)
    return matcher
