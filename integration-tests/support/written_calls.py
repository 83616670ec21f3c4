"""Writes tool calls as a format's description says that a model does."""

import json

from outrider_router.outputs.formats.description import (
    MarkedStringArguments,
    PythonArguments,
    TaggedArguments,
)


def write_calls(tool_format, calls):
    """`calls` are pairs of a name and a dict of arguments."""
    written = [
        tool_format.head.replace("INDEX", str(index)).replace("NAME", name)
        + _arguments(tool_format.arguments, arguments)
        + tool_format.tail
        for index, (name, arguments) in enumerate(calls)
    ]
    return tool_format.start + (tool_format.separator or "").join(written) + tool_format.end


def _arguments(syntax, arguments):
    if isinstance(syntax, TaggedArguments):
        return "".join(
            syntax.key.replace("IS_STRING", json.dumps(isinstance(value, str))).replace("KEY", key)
            + (value if isinstance(value, str) else json.dumps(value))
            + syntax.value_end
            + syntax.after
            for key, value in arguments.items()
        )
    if isinstance(syntax, PythonArguments):
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
    if isinstance(syntax, MarkedStringArguments):
        return _marked(arguments, syntax.quote)
    return json.dumps(arguments, ensure_ascii=False)


def _marked(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_marked(one, quote)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_marked(one, quote) for one in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else json.dumps(value)
