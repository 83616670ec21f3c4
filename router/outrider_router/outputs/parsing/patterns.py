"""A format's description, compiled to the patterns that the readers match."""

import re
from collections.abc import Iterable
from functools import lru_cache

import regex

from outrider_router.outputs.formats.description import (
    Channels,
    MarkedStringArguments,
    PythonArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
)
from outrider_router.outputs.parsing.stream import END, SENTINELS, Delimiter, Pattern

# Every repetition is bounded, since a match that is undecided is tried again with each token.
SPACE = r"\s{0,64}+"
_PLACEHOLDERS = {
    "NAME": rf"""(?P<name>[^\s<>"'`(){{}}\[\],={SENTINELS}]{{1,256}})""",
    "KEY": rf"""(?P<key>[^<>"\n{SENTINELS}]{{1,256}}?)""",
    "IS_STRING": "(?P<is_string>true|false)",
    "INDEX": r"\d{1,9}",
    "ANY": r"[\w-]{0,64}",
    '"': "[\"']?",
}
_PIECE = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]|\uff5c[A-Z]+\uff5c|\w+|`+|\S")
_PART = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]|\w+\[?|`+|\S")
_JSON_HEAD = (
    r'\{ (?:"type" : "function" , )?"name" : "(?P<name>[^"\\' + SENTINELS + r']{1,256})" , '
    r'"(?:arguments|parameters|args)" :'
).replace(" ", SPACE)
_OTHER_JSON_KEY = rf', "\w{{1,32}}" : (?:"[^"{END}]{{0,128}}"|null)'.replace(" ", SPACE)


class Markers:
    """Writes a description's strings as they appear in the stream, and as patterns."""

    def __init__(self, tokens: Iterable[str]) -> None:
        """`tokens` are the markers that the tokenizer has as single tokens."""
        ordered = sorted(tokens, key=len, reverse=True)
        self.sentinels = {marker: chr(ord(END) + 1 + i) for i, marker in enumerate(ordered)}
        self.spellings = {ord(END): ""} | {ord(s): m for m, s in self.sentinels.items()}

    def streamed(self, text: str) -> str:
        for marker, sentinel in self.sentinels.items():
            text = text.replace(marker, sentinel)
        return text

    def exact(self, *texts: str) -> str:
        """A pattern for any of `texts`."""
        options = sorted({self.streamed(text) for text in texts}, key=len, reverse=True)
        return f"(?:{'|'.join(map(re.escape, options))})"

    def loose(self, text: str) -> str:
        """A pattern for `text` with any white space within it, and none around it."""
        pieces = _PIECE.findall(text)
        return SPACE.join(_PLACEHOLDERS.get(piece) or self.exact(piece) for piece in pieces)

    def optional(self, text: str) -> str:
        """A pattern for `text` with any of its parts left out."""
        return "".join(f"(?:{self.exact(part)}{SPACE})?" for part in _PART.findall(text))

    def delimiter(self, *texts: str) -> Delimiter:
        return Delimiter.of("".join(self.streamed(text)[0] for text in texts), self.exact(*texts))


class CallPatterns:
    """What opens and closes the calls of one format."""

    def __init__(self, tool_format: ToolFormat, markers: Markers) -> None:
        self.format, self._markers = tool_format, markers
        head = tool_format.head
        if tool_format.reasoning and tool_format.reasoning.channels:
            for header_end in tool_format.reasoning.channels.header_ends:
                head = head.rpartition(header_end)[2]
        self.name_in_header = "NAME" not in head
        heads = (head, *tool_format.other_heads)
        tags = [re.split("NAME| name=|(?<=>)", one)[0] for one in heads if one.startswith("<")]
        self.triggers = tuple(filter(None, [tool_format.start_token, *tags]))  # of calls, in text
        self.start_token = markers.streamed(tool_format.start_token or END)

        tail, end = _PART.findall(tool_format.tail), tool_format.end + tool_format.wrapper[1]
        ends = _PART.findall(end if tool_format.end or not tool_format.name_in_json else f"]{end}")
        self.closers = (*tail, *ends)
        other_keys = [_OTHER_JSON_KEY] if tool_format.name_in_json else []
        self.tail = _one_of([*other_keys, *map(markers.exact, tail)])
        self.end = _one_of([f"(?:,{SPACE})?{markers.exact(part)}" for part in ends])

        lead = f"{SPACE}{markers.optional(tool_format.wrapper[0])}"
        later = f"{SPACE}(?:[,;]{SPACE})?{markers.optional(tool_format.start)}"
        if tool_format.name_in_json:
            before = markers.optional(head.partition("{")[0]) + rf"(?:\[{SPACE})?"
            first, later = lead + markers.optional(tool_format.start) + before, later + before
            self._head = rf"{_JSON_HEAD}{SPACE}(?P<end>)\{{"
        else:
            start = markers.optional if tool_format.start_token else markers.loose
            first = lead + start(tool_format.start) + SPACE
            self._head = f"(?:{'|'.join(map(markers.loose, heads))}){self._before_arguments()}"
        # For the first call and for a later one: up to the arguments, and up to a JSON object.
        self.openings = [regex.compile(one + self._head) for one in (first, later)]
        self.objects = [regex.compile(rf"{one}(?P<end>)\{{") for one in (first, later)]

        syntax = tool_format.arguments
        if isinstance(syntax, TaggedArguments):
            self._compile_tags(syntax)
        elif isinstance(syntax, MarkedStringArguments):
            self.quote = markers.delimiter(syntax.quote)

    def _before_arguments(self) -> str:
        syntax = self.format.arguments
        if isinstance(syntax, PythonArguments):
            return ""
        if isinstance(syntax, TaggedArguments):
            following = self._markers.exact(
                re.split("KEY| name=", syntax.key)[0], *self.closers, END
            )
        else:  # a call with no arguments may do without the braces
            following = self._markers.exact("{", *(c for c in self.closers if c != "```"))
        return f"{SPACE}(?P<end>){following}"

    def _compile_tags(self, syntax: TaggedArguments) -> None:
        markers, tool_format = self._markers, self.format
        key, done = markers.loose(syntax.key), markers.exact(*self.closers, *self.triggers, END)
        self.key = regex.compile(f"{SPACE}(?:{key}|(?P<end>){done})")
        newline = r"\n?" if syntax.value_end.startswith("\n") else ""
        value_end, after = syntax.value_end.strip(), re.escape(syntax.after)
        # A value may quote its closing tag, which therefore counts only before what may follow it.
        closed = f"{newline}{markers.exact(value_end)}(?P<end>){SPACE}(?:{key}|{done})"
        head = markers.loose(tool_format.head)
        last = f"{markers.loose(tool_format.tail)}{SPACE}{markers.optional(tool_format.end)}"
        if tool_format.reasoning and tool_format.reasoning.channels:
            last += markers.optional("".join(tool_format.reasoning.channels.message_ends))
        left_open = rf"(?P<end>)(?:{after}(?P<next_key>{key})|(?:{after})?{last}(?:{END}|{head}))"
        starts = (value_end, syntax.key, tool_format.tail, syntax.after or value_end)
        first = "".join(markers.streamed(one)[0] for one in starts) + "\n" * bool(newline)
        self.value_end = Delimiter.of(first, f"{closed}|{left_open}")


class FormatPatterns:
    """All that the readers need of one pair of formats and one tokenizer."""

    def __init__(
        self, reasoning: ReasoningFormat, tool_format: ToolFormat | None, tokens: Iterable[str]
    ) -> None:
        self.reasoning = reasoning
        self.markers = markers = Markers(tokens)
        self.calls = CallPatterns(tool_format, markers) if tool_format else None
        triggers, closers = (self.calls.triggers, self.calls.closers) if self.calls else ((), ())
        self.triggers = frozenset(map(markers.streamed, triggers))
        strays = [*markers.sentinels, *(c for c in closers if markers.streamed(c) != c)]
        if channels := reasoning.channels:
            self._compile_channels(channels)
            in_answer = in_reasoning = [
                *channels.header_starts,
                *channels.header_ends,
                *channels.message_ends,
            ]
        else:
            start, end = _PART.findall(reasoning.start)[0], reasoning.end.strip()
            self.reasoning_start, self.reasoning_end = map(markers.streamed, (start, end))
            self.leading_marker = regex.compile(f"{SPACE}({markers.exact(start, end)})")
            self.reasoning_label = regex.compile(markers.loose(reasoning.start[len(start) :]))
            in_answer, in_reasoning = [] if reasoning.only_first else [start, end], [end]
        self.in_answer = markers.delimiter(*in_answer, *triggers, *strays, END)
        self.in_reasoning = markers.delimiter(*in_reasoning, *triggers, *strays, END)
        self.markup = [markers.streamed(m) for m in (*in_reasoning, *triggers) if m[0] in "<["]
        # After a call within reasoning: the output ends soon, and no reasoning has gone on.
        closer = markers.exact(channels.message_ends[0] if channels else reasoning.end.strip())
        ends = channels.header_ends if channels else [reasoning.end.strip()]
        self.reasoning_ends = [markers.streamed(end) for end in ends]
        self.after_last_call = regex.compile(
            rf"(?s)(?:{SPACE}{closer}{SPACE}{END}|(?:(?!{closer})[^{END}]){{0,256}}+{END})"
        )

    def _compile_channels(self, channels: Channels) -> None:
        exact = self.markers.exact
        self.message_ends = frozenset(map(self.markers.streamed, channels.message_ends))
        self.header_markers = frozenset(
            map(self.markers.streamed, (*channels.header_starts, *channels.header_ends))
        )
        start = f"(?:{self.markers.loose(channels.message_start)}{SPACE})?"
        fields = rf"(?:{exact(*channels.header_starts, 'to=')}[^{END}]{{0,400}}?)?"
        header = rf"(?P<header>[\w.-]{{0,256}} ?{fields}{exact(*channels.header_ends)})"
        self.header = regex.compile(f"{SPACE}{start}(?:{header}|(?P<end>){END})")


@lru_cache(64)
def compile_format(
    reasoning: ReasoningFormat, tool_format: ToolFormat | None, tokens: frozenset[str]
) -> FormatPatterns:
    return FormatPatterns(reasoning, tool_format, tokens)


def _one_of(sources: list[str]) -> Pattern:
    """Its `lastindex` tells which."""
    return regex.compile(f"{SPACE}(?:{'|'.join(f'({one})' for one in sources) or '(?!)'})")
