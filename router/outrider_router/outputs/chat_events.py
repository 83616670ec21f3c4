"""What a chat's output consists of, in no API's terms. Each dialect renders these."""

from collections.abc import Iterable
from itertools import groupby

import msgspec


class Text(msgspec.Struct, frozen=True, gc=False):
    """Part of the answer. Never empty."""

    text: str


class Reasoning(msgspec.Struct, frozen=True, gc=False):
    """Part of the model's thinking, without its markers. Never empty."""

    text: str


class ToolCallStart(msgspec.Struct, frozen=True, gc=False):
    """Opens a call. Only its `ToolCallArguments` come before its `ToolCallEnd`."""

    id: str
    name: str


class ToolCallArguments(msgspec.Struct, frozen=True, gc=False):
    """The next part of the open call's arguments, which are a JSON object in every format."""

    text: str


class ToolCallEnd(msgspec.Struct, frozen=True, gc=False):
    """Closes the open call. Unless it `is_whole`, it was cut off or malformed, and must not run."""

    is_whole: bool


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    """A whole call."""

    id: str
    name: str
    arguments: str


ChatEvent = Text | Reasoning | ToolCallStart | ToolCallArguments | ToolCallEnd
MessagePart = Text | Reasoning | ToolCall


def message_parts(events: Iterable[ChatEvent]) -> list[MessagePart]:
    """The events in their order, with neighbours of one kind joined. Only whole calls are kept."""
    parts: list[MessagePart] = []
    start, arguments = ToolCallStart("", ""), list[str]()
    for event in events:
        if isinstance(event, ToolCallStart):
            start, arguments = event, []
        elif isinstance(event, ToolCallArguments):
            arguments.append(event.text)
        elif not isinstance(event, ToolCallEnd):
            parts.append(event)
        elif event.is_whole:
            parts.append(ToolCall(start.id, start.name, "".join(arguments)))
    joined: list[MessagePart] = []
    for kind, run in groupby(parts, type):
        if kind is Text or kind is Reasoning:
            joined.append(kind("".join(p.text for p in run if not isinstance(p, ToolCall))))
        else:
            joined += run
    return joined
