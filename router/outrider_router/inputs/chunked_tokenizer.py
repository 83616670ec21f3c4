"""Tokenizes a long text in chunks, with the ids and offsets that one call would give.

`tokenizers` needs some hundred bytes for each token, and cannot be stopped part-way. So a text is
encoded in overlapping windows, and two windows are stitched together only where both give the
same tokens. If they never do, the window is doubled.

Inside a word this is exact for BPE, where a sequence is the encoding of its text whenever each
pair of neighbours is. Other models are stitched only at a place that no token can span.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import numpy.typing as npt
import regex
from tokenizers import Tokenizer, models

from outrider_router.errors import InvalidRequestError

Tokens = npt.NDArray[np.int64]  # [tokens, 4], with these columns:
ID, START, STOP, BEGINS_WORD = range(4)

MAX_WINDOW_CHARS = 2_100_000

_WORD_HEAD_CHARS = 4
_MAX_SHIFTS = 130
# How pre-tokenizers split the beginning of such a run depends on how it ends.
_RUN = regex.compile(r"\s++|[\p{Lu}\p{Lt}]++|\p{N}++")
_DIGIT_GROUPS = 12  # a multiple of each size of group that digits are split into
_UNBROKEN = f"the text has a word or a gap of over {MAX_WINDOW_CHARS} characters"


@dataclass(frozen=True)
class _Window:
    """The tokens of text[start:stop], encoded after `head`. Those near its edges may be wrong."""

    head: str
    start: int
    stop: int
    tokens: Tokens

    def index_at(self, position: int) -> int:
        return int(np.count_nonzero(self.tokens[:, START] < position))


class Chunker:
    """Chunked encoding for one tokenizer. It adds no special tokens."""

    def __init__(self, backend: Tokenizer, margin_chars: int, window_chars: int) -> None:
        """`margin_chars` is over twice the longest token, and at most an eighth of a window."""
        self.backend = backend
        self.margin_chars = margin_chars
        self.window_chars = window_chars
        self._is_bpe = isinstance(backend.model, models.BPE)
        self._is_unigram = isinstance(backend.model, models.Unigram)
        marks = ("continuing_subword_prefix", "end_of_word_suffix")
        self._has_plain_names = self._is_unigram or (
            self._is_bpe and not any(getattr(backend.model, mark) for mark in marks)
        )

    def chunks(self, text: str, max_tokens: int | None = None) -> Iterator[Tokens]:
        """Raises `TooManyTokensError` rather than read on when it is past `max_tokens`."""
        return _TextEncoder(self, text).chunks(0, max_tokens)

    def chunks_near_end(self, text: str, count: int) -> Iterator[Tokens]:
        """They reach back over the last `count` tokens at least, if the text has that many."""
        length = self.window_chars + 4 * count
        reach = 2 * length + MAX_WINDOW_CHARS
        while (start := len(text) - length) > self.window_chars:
            if (boundary := self._stable_boundary(text, start)) is not None:
                chunks = _TextEncoder(self, text).chunks(start, None)
                kept = [chunk[chunk[:, START] >= boundary] for chunk in chunks]
                if sum(map(len, kept)) >= count:
                    return iter(kept)
                reach = 2 * length + MAX_WINDOW_CHARS
            elif length > reach:
                raise InvalidRequestError(_UNBROKEN)
            length *= 2
        return self.chunks(text)

    def may_cut(self, before: Tokens, after: Tokens) -> bool:
        """Whether two windows that agree on these neighbours may be stitched between them."""
        if after[BEGINS_WORD] or self._is_bpe:
            return True
        return self._is_unigram and self._never_join(before, after)

    def _stable_boundary(self, text: str, start: int) -> int | None:
        """A place soon after `start` from which no token depends on the text before `start`."""
        margin = self.margin_chars
        window = _TextEncoder(self, text).encode("", start, start + 4 * margin)
        inner = window.tokens[window.index_at(start + margin) : window.index_at(start + 3 * margin)]
        for before, after in pairwise(inner):
            place = int(after[START])
            if before[START] == place or _RUN.match(text[place - 1]):
                continue
            if after[BEGINS_WORD] and text[place - 1] != text[place]:
                return place
            if self._has_plain_names and self._never_join(before, after):
                return place
        return None

    def _never_join(self, before: Tokens, after: Tokens) -> bool:
        """Whether no token of the vocabulary could span the place between these two."""
        if before[START] == after[START]:
            return False
        left, right = (self.backend.id_to_token(token[ID]) or " " for token in (before, after))
        return (left[-1], right[0]) not in self._pairs_in_tokens or right.startswith("<0x")

    @cached_property
    def _pairs_in_tokens(self) -> set[tuple[str, str]]:
        return {pair for token in self.backend.get_vocab() for pair in pairwise(token)}


class TooManyTokensError(Exception):
    """A text has more tokens than its reader wants."""


class _TextEncoder:
    """One pass over one text."""

    def __init__(self, chunker: Chunker, text: str) -> None:
        self._chunker = chunker
        self._text = text
        self._margin = chunker.margin_chars
        self._word_start = 0  # of the word that the last window began in
        # The run that the last window ended in, so that a long one is not read again and again.
        self._run_start = self._run_stop = self._last_newline = 0

    def chunks(self, start: int, max_tokens: int | None) -> Iterator[Tokens]:
        window, done = self.encode("", start, start + self._chunker.window_chars), 0
        passed = 0  # the tokens yielded, which reach up to index `done` of the window
        while window.stop < len(self._text):
            # What follows may change the window's tokens, but not halve them.
            min_tokens = passed + max(0, (len(window.tokens) - done) // 2 - self._margin)
            if max_tokens is not None and min_tokens > max_tokens:
                raise TooManyTokensError
            if stitch := self._stitch(window, done):
                cut, following, resumed = stitch
                yield window.tokens[done:cut]
                window, done, passed = following, resumed, passed + cut - done
                continue
            length = window.stop - window.start
            if length >= MAX_WINDOW_CHARS:
                raise InvalidRequestError(_UNBROKEN)
            stop = window.start + min(2 * length, MAX_WINDOW_CHARS)
            window = self.encode(window.head, window.start, stop)
        yield window.tokens[done:]

    def _stitch(self, window: _Window, done: int) -> tuple[int, _Window, int] | None:
        """The next window, between the indices that one token has in `window` and in it."""
        low, high = window.stop - 2 * self._margin, window.stop - self._margin
        tokens, first, last = window.tokens, window.index_at(low), window.index_at(high)
        cuts = range(max(first, done + 1), last)
        cut = next((i for i in cuts if self._chunker.may_cut(tokens[i - 1], tokens[i])), None)
        if cut is None:
            return None

        def agrees(other: _Window) -> bool:
            shared = other.tokens[other.index_at(low) : other.index_at(high)]
            return np.array_equal(shared, tokens[first:last])

        for attempt, (head, start) in enumerate(self._candidate_starts(window, low - self._margin)):
            if attempt and not agrees(self.encode(head, start, window.stop)):  # a cheap trial
                continue
            following = self.encode(head, start, start + self._chunker.window_chars)
            if agrees(following):
                return cut, following, following.index_at(low) + cut - first
            if attempt:
                break
        return None

    def _candidate_starts(self, window: _Window, position: int) -> Iterator[tuple[str, int]]:
        """Heads and starts for a window that begins near `position`, the likeliest first."""
        earlier = window.tokens[: window.index_at(position)]
        words = earlier[earlier[:, BEGINS_WORD] == 1, START]
        if len(words) > bool(window.head):
            self._word_start = int(words[-1])
        if position - self._word_start <= self._margin:
            head, start = "", self._word_start
        else:  # a word's first characters decide where the pre-tokenizer ends it
            head = self._text[self._word_start : self._word_start + _WORD_HEAD_CHARS]
            start = position
        # In a text that repeats itself, only some starts fall into step with the tokens so far.
        return ((head, start + shift) for shift in range(min(self._margin // 2, _MAX_SHIFTS)))

    def encode(self, head: str, start: int, stop: int) -> _Window:
        stop = min(stop, len(self._text))
        window_text = head + self._text[start:stop] + self._end_of_run(stop)
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._chunker.backend.encode_batch([window_text], add_special_tokens=False)
        tokens = np.empty((len(encoding), 4), np.int64)
        offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding))
        tokens[:, ID] = encoding.ids
        tokens[:, START : STOP + 1] = offsets.reshape(-1, 2) + start - len(head)
        tokens[:, BEGINS_WORD] = np.diff(np.array(encoding.word_ids), prepend=-1) != 0
        return _Window(head, start, stop, tokens)

    def _end_of_run(self, stop: int) -> str:
        """If a window ends in a run: the rest of it, shortened, and a little of what follows."""
        text = self._text
        if not self._run_start <= stop < self._run_stop:
            if not (run := _RUN.match(text, stop, concurrent=True)):
                return ""
            self._run_start, self._run_stop = run.span()
            self._last_newline = max(text.rfind(mark, stop, run.end()) for mark in "\r\n")
        resumed = self._run_stop - (self._run_stop - stop) % _DIGIT_GROUPS
        newline = "\n" if stop <= self._last_newline < resumed else ""
        return newline + text[resumed : self._run_stop + self._margin]
