"""Reads a series of tool calls, in any `ToolFormat`."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from outrider_router.outputs.chat_events import Text
from outrider_router.outputs.formats.description import (
    MarkedStringArguments,
    PythonArguments,
    TaggedArguments,
)
from outrider_router.outputs.parsing.event_writer import EventWriter
from outrider_router.outputs.parsing.literals import LiteralReader, literal_as_json
from outrider_router.outputs.parsing.patterns import SPACE, CallPatterns
from outrider_router.outputs.parsing.stream import (
    MalformedCallError,
    OutputCutError,
    Pattern,
    Reader,
    TextStream,
)
from outrider_router.outputs.parsing.tagged_arguments import read_tagged_arguments

_OBJECT = regex.compile(rf"{SPACE}(?P<end>)\{{")
# JSON that nothing has announced may be an answer, which should not wait to be streamed.
_MAX_UNANNOUNCED_CHARS = 256
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class CallReader:
    """What turns out not to be a call is left unread. A call's own markers announce it; one that
    has none must name one of the `functions`."""

    def __init__(
        self,
        stream: TextStream,
        writer: EventWriter,
        patterns: CallPatterns,
        functions: Mapping[str, Any],
    ) -> None:
        self.is_open = False  # within a call's arguments
        self._stream, self._writer, self._patterns = stream, writer, patterns
        self._format, self._functions = patterns.format, functions
        self._is_constrained = self._is_announced = False
        self._last_begun = -1  # where the last call's arguments begin

    def read(self, *, is_constrained: bool, header: str | None = None) -> Reader[int]:
        """Returns how many there were. `header` is the name, or empty, from a call's channel."""
        stream, patterns, count = self._stream, self._patterns, 0
        # In a format with channels, a grammar knows a call only by its header.
        self._is_constrained = is_constrained and (header is not None or not self._format.reasoning)
        while (yield from self._call(count, header)):
            count += 1
            if not self._writer.is_muted:
                stream.release()
                self._writer.begin_section(Text)
            yield from self._skip(patterns.tail)
            if patterns.name_in_header:
                break
        if count:
            yield from self._skip(patterns.end)
        return count

    def abandon(self) -> None:
        """Forgets the open call, if a `read` was left unfinished."""
        self._end(is_whole=False)

    def _call(self, number: int, header: str | None) -> Reader[bool]:
        stream = self._stream
        start = stream.mark()
        in_list = number > 0 and self._is_announced and bool(self._format.start)
        self._is_announced = in_list or header is not None
        try:
            if self._patterns.name_in_header:
                name = header if (yield from stream.accept(_OBJECT)) else None
            else:
                name = yield from self._head(min(number, 1))
            if name:
                self._begin(name)
                yield from self._arguments(name)
            elif self._format.name_in_json:
                yield from self._whole_object(min(number, 1))
            else:
                raise MalformedCallError
        except MalformedCallError:
            self._end(is_whole=False)
            stream.rewind(start)
            return False
        except OutputCutError:
            was_open = self.is_open
            self._end(is_whole=False)
            stream.rewind(start)
            is_marked = number or self._is_announced or self._patterns.triggers
            if was_open or is_marked or self._begins_a_call(stream.text[stream.at :]):
                stream.take_rest()
                self._writer.begin_section(Text)
            raise
        self._end(is_whole=True)
        return True

    def _begins_a_call(self, text: str) -> bool:
        """Whether it is the start of one function's head, and more than a bracket."""
        text, opening = "".join(text.split()), self._format.start + self._format.head
        heads = (opening.replace(" ", "").replace("NAME", name) for name in self._functions)
        return len(text) > 2 and any(head.startswith(text) for head in heads)

    def _head(self, later: int) -> Reader[str | None]:
        head = yield from self._stream.accept(self._patterns.openings[later])
        if head is None:
            return None
        self._note_markers(head[0], later)
        return head["name"]

    def _note_markers(self, opening: str, later: int) -> None:
        has_start_token = self._patterns.start_token in opening
        self._is_announced |= has_start_token or not opening.lstrip(" \n<")[:1].isprintable()
        if self._format.start_token and not (has_start_token or (later and self._format.start)):
            self._is_constrained = False  # a grammar takes this for text

    def _begin(self, name: str) -> None:
        if not self._is_announced and name not in self._functions:
            raise MalformedCallError
        if self._stream.position == self._last_begun:  # another of its markers has led here again
            raise MalformedCallError
        if not self._writer.is_muted:
            self._last_begun = self._stream.position
        self.is_open = True
        self._writer.begin_call(name, is_constrained=self._is_constrained)

    def _end(self, *, is_whole: bool) -> None:
        self.is_open = False
        self._writer.end_call(is_whole=is_whole)

    def _arguments(self, name: str) -> Reader[None]:
        stream, write, syntax = self._stream, self._writer.arguments.append, self._format.arguments
        if isinstance(syntax, TaggedArguments):
            schema = self._functions.get(name)
            yield from read_tagged_arguments(stream, write, self._patterns, syntax, schema)
        elif isinstance(syntax, PythonArguments):
            reader = LiteralReader(stream, write, unescaped_quotes=syntax.unescaped_quotes)
            yield from reader.keyword_arguments()
        elif (yield from stream.peek()) != "{":
            write("{}")
        elif isinstance(syntax, MarkedStringArguments):
            yield from LiteralReader(stream, write, marked_quote=self._patterns.quote).value()
        else:
            yield from LiteralReader(stream, write, keeps_space=True).value()

    def _whole_object(self, later: int) -> Reader[None]:
        """A call whose keys are not the usual ones in their usual order cannot be streamed."""
        stream, pieces = self._stream, list[str]()
        opening = yield from stream.accept(self._patterns.objects[later])
        if opening is None:
            raise MalformedCallError
        self._note_markers(opening[0], later)
        limit = None if self._is_announced else stream.position + _MAX_UNANNOUNCED_CHARS
        for _ in LiteralReader(stream, pieces.append).value():
            if limit and stream.position > limit:
                raise MalformedCallError
            yield
        if limit and stream.position > limit:
            raise MalformedCallError
        name, arguments = _name_and_arguments("".join(pieces))
        self._begin(name)
        self._writer.arguments.append(arguments)

    def _skip(self, closers: Pattern) -> Reader[None]:
        """Any of them, in their order."""
        stream, reached = self._stream, 0
        try:
            while match := (yield from stream.look(closers)):
                if (index := match.lastindex or 0) < reached:
                    return
                stream.at, reached = match.end(), index
        except OutputCutError:
            stream.take_rest()
            raise


def _name_and_arguments(text: str) -> tuple[str, str]:
    try:
        call = json.loads(text)
        call = call["function"] if isinstance(call.get("function"), dict) else call
        name = call.get("name")
        arguments: Any = next(filter(None, map(call.get, _ARGUMENT_KEYS)), {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise MalformedCallError from None
    has_stray_keys = call.keys().isdisjoint(_ARGUMENT_KEYS) and call.keys() - {"name", "type", "id"}
    as_json = literal_as_json(arguments) or ""
    if has_stray_keys or not (name and isinstance(name, str) and as_json.startswith("{")):
        raise MalformedCallError
    return name, as_json
