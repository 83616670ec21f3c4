"""Structured output: masks the tokens that a row's grammar does not allow."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from torch import Tensor

from outrider_kernels.sampling import apply_masks
from outrider_proto import generate_pb2 as pb
from outrider_runtime.cores import usable_cores
from outrider_shard.sampling.base import LogitsProcessor, SampledLines
from outrider_shard.sampling.bounded_strings.masks import BoundedStrings, Masks, OpenString, allows
from outrider_shard.sampling.bounded_strings.schemas import has_plain_bounded_strings
from outrider_shard.sampling.host_tokens import Context

_CACHED_GRAMMARS = 64
_QUICK_COMPILE_SECONDS = 0.02
_MAX_THREADS = 32
_MIN_PARALLEL_TOKENS = 16  # fewer are consumed sooner than the threads wake
# Sets of tokens that a mask takes in whole, without a walk through them. Beside llguidance's own
# there are shorter ones, for a string that is near its maxLength.
_STRING_CHARACTER = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_STRING_CHARACTER}{{1,{length}}}" for length in (2, 4, 6, 8, 10, 15, 30)),
    f"{_STRING_CHARACTER}+",
]


class _Tables(NamedTuple):
    tokenizer: LLTokenizer
    strings: BoundedStrings | None  # if they serve this vocabulary


class _Compiled(NamedTuple):
    matcher: LLMatcher
    seconds: float  # that compiling it took
    strings: BoundedStrings | None  # if they serve this grammar


@dataclass(slots=True)
class _Cursor:
    """A place in a grammar."""

    matcher: LLMatcher
    strings: BoundedStrings | None
    open_string: OpenString | None = None

    def copy(self) -> "_Cursor":
        return _Cursor(self.matcher.deep_copy(), self.strings, copy(self.open_string))


@dataclass
class GrammarState:
    """One row's place in its grammar."""

    started: Future[_Cursor]
    seen_tokens: int  # of the output

    @cached_property
    def cursor(self) -> _Cursor:
        return self.started.result()


class GrammarProcessor(LogitsProcessor[GrammarState]):
    """Applies llguidance's masks, which the host computes during the forward pass."""

    reads_host_tokens = True

    def __init__(self, vocabulary: pb.GrammarVocabulary, local_ranks: int = 1) -> None:
        """It takes its share of the cores among this host's `local_ranks`."""
        self.mask_words = -(-vocabulary.vocab_size // 32)
        self._vocabulary = vocabulary
        self._tables: _Tables | None = None
        self._tables_lock = threading.Lock()
        self._executor = LLExecutor(min(max(usable_cores() // local_ranks, 1), _MAX_THREADS))
        self._starters = ThreadPoolExecutor(4, "grammar")
        self.compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)  # for any thread to call

    def load_vocabulary(self) -> _Tables:
        """The first grammar calls it. For 150,000 tokens that holds the GIL for about a second."""
        with self._tables_lock:
            if self._tables is None:
                self._tables = _tables_for(self._vocabulary)
            return self._tables

    def new_state(self, new: pb.NewRow) -> GrammarState | None:
        if not new.sampling.grammar:
            return None
        earlier_output = new.token_ids[new.prompt_tokens : -1]
        started = self._starters.submit(self._start, new.sampling.grammar, earlier_output)
        return GrammarState(started, len(earlier_output))

    def forced_tokens(self, state: GrammarState, output: Sequence[int]) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice. The masks force the same."""
        self._catch_up([state], [output])
        matcher = state.cursor.matcher
        return [] if matcher.is_stopped() else matcher.compute_ff_tokens()

    def __call__(
        self, logits: Tensor, states: Sequence[GrammarState], lines: SampledLines
    ) -> Tensor:
        slots = torch.arange(len(states), device=lines.device)
        masks, errors = self.masks_for(states, lines.contexts, lines.width, lines.device)
        if errors:
            lines.report(errors.get)
        apply_masks(logits, slots, masks.to(lines.device, non_blocking=logits.is_cuda))
        return logits

    def masks_for(
        self,
        states: Sequence[GrammarState],
        contexts: Callable[[], Sequence[Context]],
        width: int,
        device: torch.device,
    ) -> tuple[Tensor, dict[int, str]]:
        """As `fill_masks`, into new memory that is safe to send to `device` with `non_blocking`."""
        shape = (len(states), self.mask_words)
        masks = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        return masks, self.fill_masks(masks.numpy(), states, contexts(), width)

    def fill_masks(
        self, masks: Masks, states: Sequence[GrammarState], contexts: Sequence[Context], width: int
    ) -> dict[int, str]:
        """Returns the errors, by line. After an error or a forbidden draft, all is allowed.

        Drafts go to a copy of the matcher: some grammars cannot roll back, and an error is final.
        """
        self._catch_up(states[::width], [context.output for context in contexts[::width]])
        pending = [(states[line].cursor, line) for line in range(0, len(states), width)]
        errors = {}
        while pending:
            self._compute(pending, masks)
            computed, pending = pending, []
            for cursor, line in computed:
                left = -(line + 1) % width
                if cursor.matcher.is_error():
                    masks[line : line + 1 + left] = -1
                    cause = cursor.matcher.get_error().partition("\n")[0]
                    errors[line] = f"the grammar cannot be followed any further: {cause}"
                elif left:
                    draft = contexts[line + 1].last_token
                    if allows(masks, line, draft):
                        pending.append((cursor if line % width else cursor.copy(), line + 1))
                    else:
                        masks[line + 1 : line + 1 + left] = -1
            self._consume([(cursor, contexts[line].last_token) for cursor, line in pending])
        return errors

    def _compute(self, pending: list[tuple[_Cursor, int]], masks: Masks) -> None:
        """Writes each cursor's mask to its line."""
        walked = []
        for cursor, line in pending:
            strings, string = cursor.strings, cursor.open_string
            if not (strings and string and strings.narrow(string, cursor.matcher, masks[line])):
                walked.append((cursor, line))
        if not walked:
            return
        matchers = [(cursor.matcher, line) for cursor, line in walked]
        fill_next_token_bitmask_par(self._executor, matchers, masks)
        for cursor, line in walked:
            if cursor.strings and not cursor.open_string:
                cursor.open_string = cursor.strings.open(masks, line)

    def _catch_up(self, states: Sequence[GrammarState], outputs: Sequence[Sequence[int]]) -> None:
        """Has each row consume the rest of its output."""
        while True:
            tokens = []
            for state, output in zip(states, outputs, strict=True):
                if state.seen_tokens < len(output):
                    tokens.append((state.cursor, output[state.seen_tokens]))
                    state.seen_tokens += 1
            if not tokens:
                return
            self._consume(tokens)

    def _consume(self, tokens: list[tuple[_Cursor, int]]) -> None:
        running = []
        for cursor, token in tokens:
            if cursor.open_string and cursor.strings:
                cursor.open_string = cursor.strings.after(cursor.open_string, token)
            if not cursor.matcher.is_stopped():
                running.append((cursor.matcher, token))
        if len(running) >= _MIN_PARALLEL_TOKENS:
            self._executor.consume_token_par(running)
        else:
            for matcher, token in running:
                matcher.consume_token(token)

    def _start(self, grammar: str, earlier_output: list[int]) -> _Cursor:
        # Copies share one lexer and its lock, so their masks cannot be computed side by side.
        # A row gets a matcher of its own, unless compiling one would hold up its step.
        original, seconds, strings = self.compiled(grammar)
        quick = seconds < _QUICK_COMPILE_SECONDS
        matcher = self._new_matcher(grammar) if quick else original.deep_copy()
        if earlier_output:
            matcher.consume_tokens(earlier_output)
        return _Cursor(matcher, strings)

    def _compile(self, grammar: str) -> _Compiled:
        strings = self.load_vocabulary().strings
        start = time.thread_time()
        matcher = self._new_matcher(grammar)
        seconds = time.thread_time() - start
        is_served = not matcher.is_error() and has_plain_bounded_strings(grammar)
        return _Compiled(matcher, seconds, strings if is_served else None)

    def _new_matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.load_vocabulary().tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest
        return matcher


def _tables_for(vocabulary: pb.GrammarVocabulary) -> _Tables:
    eos_ids = list(vocabulary.eos_token_ids)
    tokenizer = LLTokenizer(vocabulary.tokenizer_json, vocabulary.vocab_size, eos_ids, _SLICES)
    with suppress(ValueError):
        return _Tables(tokenizer, BoundedStrings(tokenizer))
    return _Tables(tokenizer, None)
