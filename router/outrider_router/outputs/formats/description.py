"""The description of an output format. The parser reads by it, and grammars are built from it.

Each string is spelled as the chat template writes it, white space included. The parser is more
lenient: it takes any white space between the parts, and does without the closing ones.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

# The keys under which chat templates and response templates have a message's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")
_BETWEEN_BARS = re.compile("(?<=[</])\uff5c[A-Z]+\uff5c")  # a token that is only part of a tag


def markers_in(*texts: str) -> tuple[str, ...]:
    """The parts of `texts` that a tokenizer may have as single tokens, the longest first."""
    found = {m for text in texts for kind in (_TAG, _BETWEEN_BARS) for m in kind.findall(text)}
    return tuple(sorted(found, key=lambda marker: (-len(marker), marker)))


class Section(Enum):
    """Where in its turn the model is."""

    START = auto()  # it may yet reason or, in a format with channels, has a header to write
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Channels:
    """A turn that is a series of messages, each with a header that says what its body is."""

    message_start: str  # the prompt ends with the first message's
    header_starts: tuple[str, ...]
    header_ends: tuple[str, ...]
    message_ends: tuple[str, ...]
    reasoning_header: str  # a regex, found in the header of reasoning
    call_header: str  # a regex, found in the header of a call; its group, if any, is the name
    preamble_start: str = ""  # before words that announce calls, if not as before an answer


@dataclass(frozen=True)
class ReasoningFormat:
    """A turn is `start` + reasoning + `end`, which is optional, and then the answer or calls."""

    name: str
    start: str
    end: str
    answer_start: str = ""  # before an answer in words, and not before calls
    answer_end: str = ""  # between it and the token that ends the turn
    channels: Channels | None = None
    only_first: bool = False  # within an answer, `start` is a word like any other

    @property
    def markers(self) -> tuple[str, ...]:
        c = self.channels
        more = (*c.header_starts, *c.header_ends, *c.message_ends) if c else ()
        return markers_in(self.start, self.end, self.answer_start, self.answer_end, *more)

    def section_after(self, prompt: str, continued: str = "") -> Section:
        """Where the output starts. `continued` is the message that the model goes on with."""
        if channels := self.channels:
            message = prompt.rpartition(channels.message_start)[2]
            ends = [message.index(end) + len(end) for end in channels.header_ends if end in message]
            if not ends:
                return Section.START
            is_reasoning = re.search(channels.reasoning_header, message[: min(ends)])
            return Section.REASONING if is_reasoning else Section.ANSWER
        start, end, prompt = self.start.strip(), self.end.strip(), prompt.rstrip()
        if prompt.endswith(start) or (
            continued.lstrip().startswith(start) and end not in continued
        ):
            return Section.REASONING
        return Section.ANSWER if continued or prompt.endswith(end) else Section.START


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object."""


@dataclass(frozen=True)
class TaggedArguments:
    """`key` + value + `value_end` + `after`, for each argument.

    A string is written as it is, with no quotes or escapes, and any other value as JSON.
    """

    key: str  # KEY stands for the name; IS_STRING, if there, for `true` or `false`
    value_end: str
    after: str = ""


@dataclass(frozen=True)
class PythonArguments:
    """`a="x", b=[1, True])`: keyword arguments, up to and with the closing parenthesis."""

    quote: str = '"'  # the template's; the parser reads both, and JSON's constants too
    unescaped_quotes: bool = False  # a string may hold its own quote with no backslash


@dataclass(frozen=True)
class MarkedStringArguments:
    """`{a:QxQ,b:[1,true]}`: JSON with bare keys, and with unescaped strings between two `quote`."""

    quote: str


ArgumentSyntax = JsonArguments | TaggedArguments | PythonArguments | MarkedStringArguments


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `start`, then `head` + arguments + `tail` for each with `separator`, then `end`."""

    name: str
    head: str  # NAME stands for the function's, and INDEX for a number that counts the calls
    tail: str
    separator: str | None  # None if a turn has only one call
    start: str = ""
    end: str = ""
    # What `start + head` begins with. Without one, calls begin the answer or have a channel.
    start_token: str | None = None
    arguments: ArgumentSyntax = JsonArguments()
    other_heads: tuple[str, ...] = ()  # only read; ANY stands for a word that is skipped
    head_in_history: str | None = None  # the template's, if the model mostly writes another
    wrapper: tuple[str, str] = ("", "")  # only read: what may come before `start` and after `end`
    reasoning: ReasoningFormat | None = None  # the one whose channels the calls are sent in
    nine_character_ids: bool = False  # the chat template accepts no other
    id_in_history: str | None = None  # the template writes a call's id in place of its name

    @property
    def markers(self) -> tuple[str, ...]:
        """Those that a tokenizer may have as single tokens."""
        texts = [self.start, self.head, self.tail, self.separator or "", self.end]
        if isinstance(self.arguments, TaggedArguments):
            texts += [self.arguments.key, self.arguments.value_end]
        elif isinstance(self.arguments, MarkedStringArguments):
            texts.append(self.arguments.quote)
        return markers_in(*texts, *self.other_heads, *self.wrapper)

    @property
    def name_in_json(self) -> bool:
        return '{"name"' in self.head
