"""Reads a whole turn: its reasoning, its answer and its calls, in whatever order they come."""

import re

from outrider_router.outputs.chat_events import Reasoning, Text
from outrider_router.outputs.formats.description import Channels, Section
from outrider_router.outputs.parsing.calls import CallReader
from outrider_router.outputs.parsing.event_writer import EventWriter
from outrider_router.outputs.parsing.patterns import FormatPatterns
from outrider_router.outputs.parsing.stream import END, Match, OutputCutError, Reader, TextStream

_MIN_MARKUP_CHARS = 3  # less of a marker than this, at a cut, is taken for text
# What proves to be no call is read again as text. A model that loops on the start of a call would
# make that quadratic, so past this much no more calls are looked for.
_MAX_REREAD_CHARS = 1 << 17


class TurnReader:
    """Follows the markers between sections. A section that is left open ends at the next."""

    def __init__(
        self,
        stream: TextStream,
        writer: EventWriter,
        patterns: FormatPatterns,
        calls: CallReader | None,
        *,
        is_constrained: bool,
    ) -> None:
        self._stream, self._writer, self._patterns, self._calls = stream, writer, patterns, calls
        self._is_constrained = is_constrained
        self._shows_markers = False  # they are being quoted, or are part of a malformed call
        self._earlier_reasoning_tokens = 0
        self._reasoning_since: int | None = None  # how many tokens came before this reasoning

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning_since is not None

    @property
    def reasoning_tokens(self) -> int:
        since = self._reasoning_since
        current = 0 if since is None else self._stream.token_count - since
        return self._earlier_reasoning_tokens + current

    def read(self, section: Section, *, trim: bool) -> Reader[None]:
        if section is Section.REASONING:
            self._begin_reasoning(0, trim=trim)
        try:
            if channels := self._patterns.reasoning.channels:
                yield from self._messages(channels, has_header=section is Section.START)
            else:
                yield from self._sections()
        except OutputCutError:
            rest = self._stream.take_rest()
            if not self._is_markup(rest.strip()):
                self._writer.write(rest)
        self._writer.write("")

    def _sections(self) -> Reader[None]:
        stream, patterns, calls = self._stream, self._patterns, self._calls
        while True:
            if leading := (yield from stream.look(patterns.leading_marker)):
                match, marker = leading, leading[1]
            else:
                is_bare = calls and not (patterns.triggers or self.in_reasoning)
                if is_bare and (yield from self._read_calls()):
                    continue
                found = yield from self._body()
                if found is None:
                    continue
                match, marker = found, found[0]
            if marker == END:
                return
            stream.at = match.end()
            if marker == patterns.reasoning_end:
                self._begin_answer()
            else:
                self._begin_reasoning(stream.token_count - 1)
                try:
                    yield from stream.accept(patterns.reasoning_label)
                except OutputCutError:
                    stream.take_rest()
                    raise

    def _messages(self, channels: Channels, *, has_header: bool) -> Reader[None]:
        stream, patterns = self._stream, self._patterns
        unread_marker = ""
        while True:
            call = None
            if has_header:
                start = stream.position
                call = yield from self._header(channels)
                if stream.position == start:
                    stream.at += len(unread_marker)  # it has begun no header after all
            has_header, unread_marker = True, ""
            if call:
                name = call[1] if call.lastindex else ""
                if stream.reread_chars < _MAX_REREAD_CHARS and (yield from self._read_calls(name)):
                    continue
                self._writer.write(call.string)
                self._shows_markers = True
            match = yield from self._body()
            if match and match[0] == END:
                return
            if match and match[0] in patterns.message_ends:
                stream.at = match.end()
                self._begin_answer(trim=False)
            elif match:
                unread_marker = match[0]

    def _header(self, channels: Channels) -> Reader[re.Match[str] | None]:
        """Reads a header if one comes. Returns its match of `call_header`, if it has one."""
        stream, since = self._stream, self._stream.token_count
        since -= stream.at < len(stream.text)  # this token is already part of it
        try:
            match = yield from stream.accept(self._patterns.header)
        except OutputCutError:
            if re.search("[<=]", stream.spelled(stream.text[stream.at :])):
                stream.take_rest()
            raise
        if match is None:
            return None
        header = stream.spelled(match["header"] or "")
        call = re.search(channels.call_header, header) if self._calls else None
        if not call and re.search(channels.reasoning_header, header):
            self._begin_reasoning(since)
        else:
            self._end_reasoning(since)
            self._begin_answer(trim=False)
        return call

    def _body(self) -> Reader[Match | None]:
        """Text up to a marker that ends its section, which stays unread. None after calls."""
        stream, patterns, writer = self._stream, self._patterns, self._writer
        delimiter = patterns.in_reasoning if self.in_reasoning else patterns.in_answer
        write = writer.write_trimmed if self.in_reasoning or self._calls else writer.write
        while True:
            match = yield from stream.copy_until(delimiter, write)
            marker = match[0]
            if marker in patterns.triggers:
                read = self._calls_in_reasoning if self.in_reasoning else self._read_calls
                if stream.reread_chars < _MAX_REREAD_CHARS and (yield from read()):
                    return None
                self._shows_markers = True
            elif marker == END or self._ends_section(marker):
                return match
            stream.at += len(marker)
            if self._shows_markers or writer.is_quoting:
                write(stream.spelled(marker))

    def _ends_section(self, marker: str) -> bool:
        patterns = self._patterns
        if patterns.reasoning.channels:
            return marker in patterns.message_ends or marker in patterns.header_markers
        if self.in_reasoning:
            return marker == patterns.reasoning_end
        if marker == patterns.reasoning_start:
            self._shows_markers = patterns.reasoning.only_first
            return not patterns.reasoning.only_first
        return False

    def _read_calls(self, header: str | None = None, *, may_trust: bool = True) -> Reader[bool]:
        assert self._calls is not None
        is_constrained = self._is_constrained and may_trust
        count = yield from self._calls.read(is_constrained=is_constrained, header=header)
        self._stream.release()
        self._shows_markers &= not count
        return count > 0

    def _calls_in_reasoning(self) -> Reader[bool]:
        """They count if the output ends after them. Otherwise the model only thought about them."""
        assert self._calls is not None
        stream, calls, ends = self._stream, self._calls, self._patterns.reasoning_ends
        start, tokens_before = stream.mark(), stream.token_count - 1
        self._writer.is_muted, are_calls = True, False
        try:
            for _ in calls.read(is_constrained=False):
                if calls.is_open and any(end in stream.read_since(start) for end in ends):
                    break  # an argument was only begun, and the reasoning has ended
                yield
            else:
                if stream.position > start:
                    are_calls = bool((yield from stream.look(self._patterns.after_last_call)))
        except OutputCutError:
            stream.take_rest()
            raise
        self._writer.is_muted = False
        calls.abandon()
        tried = stream.rewind(start)
        stream.release()
        if not are_calls or any(end in tried for end in ends):
            return False
        self._end_reasoning(tokens_before)
        self._begin_answer()
        return (yield from self._read_calls(may_trust=False))

    def _begin_reasoning(self, tokens_before: int, *, trim: bool = True) -> None:
        if self._reasoning_since is None:
            self._reasoning_since = tokens_before
        self._writer.begin_section(Reasoning, trim=trim)
        self._shows_markers = False

    def _end_reasoning(self, tokens_before: int) -> None:
        if self._reasoning_since is not None:
            self._earlier_reasoning_tokens += max(0, tokens_before - self._reasoning_since)
        self._reasoning_since = None

    def _begin_answer(self, *, trim: bool = True) -> None:
        self._end_reasoning(self._stream.token_count)
        self._writer.begin_section(Text, trim=trim)
        self._shows_markers = False

    def _is_markup(self, rest: str) -> bool:
        if self._stream.spelled(rest) != rest:
            return True
        is_long = len(rest) >= _MIN_MARKUP_CHARS
        return is_long and any(marker.startswith(rest) for marker in self._patterns.markup)
