"""Writes tool calls as a model of that format would, for a chat template that does not."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from outrider_router.outputs.formats.description import (
    ArgumentSyntax,
    MarkedStringArguments,
    PythonArguments,
    TaggedArguments,
    ToolFormat,
)


def write_calls(tool_format: ToolFormat, calls: Iterable[tuple[str, Any]]) -> str:
    """Each call is a name and its arguments. Arguments that are no object are written as JSON."""
    written = [
        tool_format.head.replace("INDEX", str(index)).replace("NAME", name)
        + _arguments(tool_format.arguments, arguments)
        + tool_format.tail
        for index, (name, arguments) in enumerate(calls)
    ]
    separator = "\n" if tool_format.separator is None else tool_format.separator
    return tool_format.start + separator.join(written) + tool_format.end


def _arguments(syntax: ArgumentSyntax, arguments: Any) -> str:
    match syntax, arguments:
        case TaggedArguments() as tags, Mapping():
            return "".join(_tagged(tags, key, value) for key, value in arguments.items())
        case PythonArguments(), Mapping():
            return ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
        case MarkedStringArguments(quote), _:
            return _with_marked_strings(quote, arguments)
    return _json(arguments)


def _tagged(tags: TaggedArguments, key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    start = tags.key.replace("IS_STRING", _json(is_string)).replace("KEY", key)
    return start + (value if is_string else _json(value)) + tags.value_end + tags.after


def _with_marked_strings(quote: str, value: Any) -> str:
    match value:
        case str():
            return quote + value + quote
        case Mapping():
            pairs = (f"{key}:{_with_marked_strings(quote, item)}" for key, item in value.items())
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(_with_marked_strings(quote, item) for item in value) + "]"
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
