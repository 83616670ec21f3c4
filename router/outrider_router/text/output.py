"""From sampled ids to a request's text, and to its end."""

import codecs
from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from outrider_router.text.stops import StopScanner
from outrider_router.text.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Finish(Enum):
    EOS = auto()
    STOP = auto()
    LENGTH = auto()


@dataclass(slots=True)
class Token:
    id: int
    logprob: float
    raw: bytes  # its own, which need not be whole characters
    special: bool  # it has no place in the text
    text: str  # what the output grows by with this token
    finish: Finish | None


class OutputText:
    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        max_tokens: int,
        eos_ids: Set[int],
        stops: Sequence[str],
        keep_stop: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._tokens_left = max_tokens
        self._eos_ids = eos_ids
        self._stops = stops
        self._scanner = StopScanner(stops, keep_stop=keep_stop) if stops else None
        self._utf8 = _Utf8Decoder("replace")

    def add(self, token_id: int, logprob: float) -> Token:
        self._tokens_left -= 1
        literal = self._vocabulary.special.get(token_id)
        finish = None
        if token_id in self._eos_ids:
            finish = Finish.EOS
        elif literal in self._stops:
            finish = Finish.STOP
        special = literal is not None or finish is not None
        if finish is None and self._tokens_left == 0:
            finish = Finish.LENGTH

        raw = self._vocabulary.bytes_of(token_id)
        text = self._utf8.decode(b"" if special else raw, finish is not None)
        if self._scanner is not None:
            text, stopped = self._scanner.feed(text, last=finish is not None)
            finish = Finish.STOP if stopped else finish
        return Token(token_id, logprob, raw, special, text, finish)
