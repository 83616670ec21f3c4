"""Converts a checkpoint's `response_template`, which is in transformers' format, to a description.

That format does not serve as ours. It holds regexes, which say what to accept and not what the
model writes, so no grammar follows from them. They match markers by text, strip the white space
of strings, and can look ahead to the output's end, so that arguments cannot stream.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import regex

from outrider_router.outputs.chat_events import ToolCall
from outrider_router.outputs.chat_parser import ParserConfig, parse_text
from outrider_router.outputs.formats.catalog import REASONING_FORMATS, THINK, TOOL_FORMATS
from outrider_router.outputs.formats.description import (
    REASONING_KEYS,
    ArgumentSyntax,
    JsonArguments,
    MarkedStringArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
    markers_in,
)

_Field = Mapping[str, Any]
_REGEX_ITEM = regex.compile(
    r"(?s)(?P<item>\\.|\[(?:\\.|[^\]\\])*\]|\((?:(?&item))*+\)|[^()])(?P<count>[*+?]\??)?"
)
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)  # the file may hold anything
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\s": " "}


def from_response_template(spec: Any) -> tuple[ToolFormat | None, ReasoningFormat | None]:
    """Each is None if the template lacks it, or has one that a description cannot express.

    A format that the catalog knows is taken from there, with its white space and other spellings.
    """
    fields = spec.get("fields") if isinstance(spec, Mapping) else None
    if not isinstance(fields, Mapping):
        return None, None
    thinking = next((fields[name] for name in REASONING_KEYS if name in fields), None)
    content = fields.get("content", {})
    tool_format = reasoning = None
    with suppress(*_UNREADABLE):
        tool_format = _tool_format(fields["tool_calls"], content)
    with suppress(*_UNREADABLE):
        reasoning = _reasoning_format(thinking, content) if thinking else None
    return tool_format, (tool_format and tool_format.reasoning) or reasoning


def _reasoning_format(field: _Field, content: _Field) -> ReasoningFormat | None:
    end = _anchor(field, "close").strip()
    start = _anchor(field, "open").strip() or end.replace("/", "", 1)  # the prompt opens it
    for known in REASONING_FORMATS.values():
        if start == known.start.strip() and known.end.startswith(end):
            return known
    if start == end or not all(text.startswith(markers_in(text)) for text in (start, end)):
        return None
    answer_start = _anchor(content, "open").strip()
    answer_end = _anchor(content, "close").strip() if answer_start else ""
    return ReasoningFormat("response_template", start, end, answer_start, answer_end)


def _tool_format(field: _Field, content: _Field) -> ToolFormat | None:
    head, tail = _anchor(field, "open").lstrip(), _anchor(field, "close").rstrip()
    tail = tail.removesuffix(_anchor(content, "close").strip())  # the turn's end is no part of it
    syntax, arguments = _syntax(field)
    start = end = separator = ""
    if "NAME" not in head:
        if field.get("transform_each"):  # one list of all calls
            start, head, end, tail, separator = f"{head}[", "", f"]{tail}", "", ", "
        head, tail = head + '{"name": "NAME", "arguments": ', "}" + tail
    example = start + head.replace("NAME", "f") + arguments + tail + end
    opener = next((m for m in markers_in(start + head) if (start + head).startswith(m)), None)
    own = ToolFormat("response_template", head, tail, separator, start, end, opener, syntax)
    candidates = [*TOOL_FORMATS.values(), *[own] * bool(opener)]
    # Lenient parsers read each other's calls, so the one with the template's own opener goes first.
    candidates.sort(key=lambda one: one.start_token != opener)
    return next((one for one in candidates if _reads(one, example)), None)


def _syntax(field: _Field) -> tuple[ArgumentSyntax, str]:
    """With the arguments `n=7`, as it writes them."""
    options = field.get("content_args", {})
    if field["content"] == "xml-inline":
        key, value_end = _example(options["tag_pattern"]).split("VALUE")
        return TaggedArguments(key, value_end), f"{key.replace('KEY', 'n')}7{value_end}"
    if field["content"] != "json":
        raise ValueError(field["content"])
    if not options.get("string_delims"):
        return JsonArguments(), '{"n": 7}'
    (quote,) = {quote for pair in options["string_delims"] for quote in pair}
    return MarkedStringArguments(quote), "{n:7}"


def _reads(tool_format: ToolFormat, example: str) -> bool:
    syntax = tool_format.arguments
    if isinstance(syntax, TaggedArguments) and not syntax.value_end:
        return False
    parts = parse_text(
        ParserConfig(tool_format.reasoning or THINK, tool_format, {"f": {}}), example
    )
    found = [(part.name, part.arguments) if isinstance(part, ToolCall) else part for part in parts]
    return found == [("f", '{"n": 7}')]


def _anchor(field: _Field, side: str) -> str:
    if literal := field.get(side):
        return str(literal[0] if isinstance(literal, list) else literal)
    return _example(field.get(f"{side}_pattern", ""))


def _example(pattern: str) -> str:
    """A text that `pattern` matches, with each named group as its name in capitals."""
    text = ""
    for match in _REGEX_ITEM.finditer(pattern):
        item, count = match["item"], match["count"] or ""
        if item == "|":
            break
        if count.startswith("*") or item in ("^", "$") or re.match(r"\(\?<?[=!]", item):
            continue
        if name := re.match(r"\(\?P?<(\w+)>", item):
            text += name[1].upper()
        elif item.startswith("("):
            text += _example(item[1:-1].removeprefix("?:"))
        elif item in _ESCAPES or not re.fullmatch(r"\.|\[.+|\\\w", item):
            text += _ESCAPES.get(item, item[-1])
        else:
            raise ValueError(item)
    return text
