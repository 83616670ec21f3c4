"""The incremental detokenizer: from sampled ids to text, and to a finish reason."""

import codecs
from collections.abc import Sequence, Set
from enum import Enum, auto

import msgspec

from outrider_proto import generate_pb2 as pb
from outrider_router.outputs.chat_events import ChatEvent
from outrider_router.outputs.chat_parser import ChatParser
from outrider_router.outputs.repetition import RepetitionDetector, RepetitionLimit
from outrider_router.outputs.stop_strings import StopStringChecker
from outrider_router.outputs.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class FinishReason(Enum):
    """Why an output has ended."""

    EOS = auto()
    STOP = auto()
    LENGTH = auto()
    REPETITION = auto()
    TOOL_CALLS = auto()  # a chat's that ended by itself, with whole calls

    @property
    def is_cut(self) -> bool:
        """Whether a limit has ended the output, and not the model or a stop string."""
        return self in (FinishReason.LENGTH, FinishReason.REPETITION)


# No GC: so many are alive that collecting them would pause streams.
class OutputToken(msgspec.Struct, gc=False):
    """One generated token, with the text that it adds."""

    id: int
    logprob: float
    raw: bytes  # the token's bytes, which need not be whole characters
    special: bool  # it has no place in the text
    text: str  # what the output grows by with this token
    finish: FinishReason | None
    top: pb.TopLogprobs | None = None
    events: Sequence[ChatEvent] = ()  # only in a chat


class Detokenizer:
    """Turns one output's ids into text, a token at a time, and checks its stop conditions."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        max_tokens: int,
        eos_ids: Set[int],
        stops: Sequence[str],
        keep_stop: bool,
        min_tokens: int = 0,
        visible_ids: Set[int] = frozenset(),
        starts_a_text: bool = False,
        forces_eos: bool = False,
        repetition: RepetitionLimit | None = None,
        parser: ChatParser | None = None,
    ) -> None:
        """`visible_ids` are special tokens that enter the text, for a parser to find there.

        A token that ends the output enters it only if it is among them, and with `keep_stop`.
        An output that `starts_a_text` does not go on from the prompt, so its first space goes.
        If the model `forces_eos` at `max_tokens`, the output ends there for its length.
        With a `parser`, stop strings apply to its answer, and cut the events and not the text.
        """
        self.parser = parser
        self.stop_string: str | None = None  # the one that has ended the output
        self._vocabulary = vocabulary
        self._count = 0
        self._at_start = starts_a_text
        self._min_tokens = min_tokens
        self._max_tokens = max_tokens
        self._forced_eos_at = max_tokens if forces_eos else 0
        self._visible_ids = visible_ids
        self._eos_ids = eos_ids
        self._stops = stops
        self._keep_stop = keep_stop
        self._repeats = RepetitionDetector(repetition) if repetition else None
        self._stop_checker = StopStringChecker(stops, keep_stop=keep_stop) if stops else None
        self._utf8 = _Utf8Decoder("replace")

    def add(self, token_id: int, logprob: float) -> OutputToken:
        self._count += 1
        may_stop = self._count > self._min_tokens
        literal = self._vocabulary.special.get(token_id)
        finish = None
        if token_id in self._eos_ids:
            finish = FinishReason.LENGTH if self._count == self._forced_eos_at else FinishReason.EOS
        elif may_stop and literal in self._stops and self._is_in_answer(token_id):
            finish, self.stop_string = FinishReason.STOP, literal
        if finish is None:
            special = literal is not None and token_id not in self._visible_ids
            if self._count == self._max_tokens:
                finish = FinishReason.LENGTH
            elif self._repeats is not None and self._repeats.add(token_id) and may_stop:
                finish = FinishReason.REPETITION
        else:
            special = not (self._keep_stop and token_id in self._visible_ids)

        raw = self._vocabulary.bytes_of(token_id)
        text = self._utf8.decode(b"" if special else raw, finish is not None)
        if self._at_start and text:
            text, self._at_start = text.removeprefix(" "), False
        token = OutputToken(token_id, logprob, raw, special, text, finish)
        checker = self._stop_checker if may_stop else None
        if (parser := self.parser) is not None:
            token.events = parser.feed(token_id, text)
            if finish is not None:
                token.events = (*token.events, *parser.finish(is_cut=finish.is_cut))
            if checker is not None:
                token.events = checker.filter_events(token.events, last=finish is not None)
        elif checker is not None:
            token.text, _ = checker.feed(text, last=finish is not None)
        if checker is not None and checker.matched is not None:
            token.finish, self.stop_string = FinishReason.STOP, checker.matched
        if token.finish and parser and not token.finish.is_cut and parser.has_whole_calls:
            token.finish = FinishReason.TOOL_CALLS
        return token

    def _is_in_answer(self, token_id: int) -> bool:
        parser = self.parser
        return parser is None or (parser.in_answer and token_id not in parser.markers)
