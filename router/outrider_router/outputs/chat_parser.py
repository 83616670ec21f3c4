"""The parser of a chat's output: from tokens to reasoning, text and tool calls, in any format."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from outrider_router.outputs.chat_events import ChatEvent, MessagePart, message_parts
from outrider_router.outputs.formats.description import ReasoningFormat, Section, ToolFormat
from outrider_router.outputs.parsing.calls import CallReader
from outrider_router.outputs.parsing.event_writer import EventWriter
from outrider_router.outputs.parsing.patterns import FormatPatterns, compile_format
from outrider_router.outputs.parsing.sections import TurnReader
from outrider_router.outputs.parsing.stream import END, OutputCutError, TextStream


@dataclass(frozen=True)
class ParserConfig:
    """What the parsers of one request's choices share."""

    reasoning: ReasoningFormat
    tool_format: ToolFormat | None = None  # None if no tools are offered
    functions: Mapping[str, Any] = field(default_factory=dict)  # each one's `parameters`
    added_tokens: Mapping[str, int] = field(default_factory=dict)  # the tokenizer's
    section: Section = Section.START  # where the prompt leaves off
    parallel_calls: bool = True  # if not, calls after the first are dropped
    strict: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # schemas that must hold
    strict_is_enforced: bool = False  # by a grammar, so that those calls can be streamed
    continues_message: bool = False  # so that white space at the start is kept

    @cached_property
    def marker_ids(self) -> dict[str, int]:
        """The markers that are single tokens. Text that only spells one of these is text."""
        markers = (*self.reasoning.markers, *(self.tool_format.markers if self.tool_format else ()))
        return {m: self.added_tokens[m] for m in markers if m in self.added_tokens}

    def parser_factory(self) -> "Callable[[], ChatParser]":
        """A format's first use compiles its patterns, so call this off the event loop."""
        patterns = compile_format(self.reasoning, self.tool_format, frozenset(self.marker_ids))
        return partial(ChatParser, self, patterns)


class ChatParser:
    """Parses one choice as it arrives. The result does not depend on how its text is split."""

    def __init__(self, config: ParserConfig, patterns: FormatPatterns) -> None:
        tool_format, sentinels = config.tool_format, patterns.markers.sentinels
        self.markers = {i: (marker, sentinels[marker]) for marker, i in config.marker_ids.items()}
        self._stream = stream = TextStream(patterns.markers.spellings)
        self._writer = writer = EventWriter(
            config.strict,
            parallel_calls=config.parallel_calls,
            nine_character_ids=tool_format is not None and tool_format.nine_character_ids,
        )
        calls = patterns.calls
        self._calls = CallReader(stream, writer, calls, config.functions) if calls else None
        self._turn = TurnReader(
            stream, writer, patterns, self._calls, is_constrained=config.strict_is_enforced
        )
        self._reader = self._turn.read(config.section, trim=not config.continues_message)
        next(self._reader)

    @property
    def reasoning_tokens(self) -> int:
        """With their markers."""
        return self._turn.reasoning_tokens

    @property
    def has_whole_calls(self) -> bool:
        return self._writer.whole_calls > 0

    @property
    def in_answer(self) -> bool:
        return not (self._turn.in_reasoning or (self._calls and self._calls.is_open))

    def feed(self, token_id: int | None, text: str) -> Sequence[ChatEvent]:
        """Takes one token, with the text that it adds.

        Raises `GenerationError` for a strict tool's call that does not fit its schema.
        """
        if token_id in self.markers:
            marker, sentinel = self.markers[token_id]
            text = text.removesuffix(marker) + sentinel
        self._stream.append(text)
        next(self._reader)
        return self._take_events()

    def finish(self, *, is_cut: bool) -> Sequence[ChatEvent]:
        """The rest, after the last token. It `is_cut` unless the model has ended it."""
        if is_cut:
            with suppress(StopIteration):
                self._reader.throw(OutputCutError())
        else:
            self._stream.text += END
            next(self._reader, None)
        return self._take_events()

    def _take_events(self) -> Sequence[ChatEvent]:
        writer = self._writer
        if writer.is_streaming_call:
            writer.flush_arguments()
        events = tuple(writer.events)  # which, unlike a list, the garbage collector soon lets be
        writer.events.clear()
        return events


def parse_text(config: ParserConfig, text: str) -> list[MessagePart]:
    """A whole output, without the token that ends it. `config` should have no `added_tokens`."""
    parser = config.parser_factory()()
    return message_parts([*parser.feed(None, text), *parser.finish(is_cut=False)])
