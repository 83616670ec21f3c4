"""Finds the format in which a chat template's own rendering of a turn parses back to that turn."""

import json
import re
from collections.abc import Collection, Iterable

from outrider_router.inputs.chat.detection.samples import FUNCTIONS, REASONING, Sample
from outrider_router.outputs.chat_events import MessagePart, Reasoning, Text, ToolCall
from outrider_router.outputs.chat_parser import ParserConfig, parse_text
from outrider_router.outputs.formats.description import ReasoningFormat, TaggedArguments, ToolFormat

_SCHEMAS = {name: function["parameters"] for name, function in FUNCTIONS.items()}
_PLACEHOLDER = re.compile("NAME|INDEX|KEY|IS_STRING")


def proven_reasoning(
    sample: Sample | None, formats: Iterable[ReasoningFormat]
) -> ReasoningFormat | None:
    """The first of `formats` that gives the sample's reasoning back, and nothing else with it."""
    if sample is None:
        return None
    for one in formats:
        if one.end not in sample.output:  # which saves compiling its patterns
            continue
        parts = _parse(sample, one, None)
        if [part.text.strip() for part in parts if isinstance(part, Reasoning)] == [REASONING]:
            return one
    return None


def proven_calls(
    sample: Sample | None, reasonings: Collection[ReasoningFormat], formats: Iterable[ToolFormat]
) -> ToolFormat | None:
    """The one of `formats` that gives the sample's calls back, with no text left over.

    Its reasoning may be in any of `reasonings`. The parser is lenient, so several formats may pass.
    The one spelled most like the sample wins, since a grammar holds the model to that spelling.
    """
    if sample is None:
        return None
    passed = [
        one
        for one in formats
        if any(_calls_survive(sample, one, one.reasoning or other) for other in reasonings)
    ]
    return max(passed, key=lambda one: _likeness(sample.output, one), default=None)


def _calls_survive(sample: Sample, tool_format: ToolFormat, reasoning: ReasoningFormat) -> bool:
    if (tool_format.start_token or "") not in sample.output:  # which saves compiling its patterns
        return False
    parts = _parse(sample, reasoning, tool_format)
    if any(isinstance(part, Text) and part.text.strip() for part in parts):
        return False
    calls = [(p.name, json.loads(p.arguments)) for p in parts if isinstance(p, ToolCall)]
    # Some templates put quotes around every value, which their models do not.
    return [(name, {k: str(v) for k, v in arguments.items()}) for name, arguments in calls] == [
        (name, {k: str(v) for k, v in arguments.items()}) for name, arguments in sample.calls
    ]


def _likeness(output: str, one: ToolFormat) -> tuple[int, int]:
    """Fewer of the format's strings missing from `output`, and then more of its text there."""
    texts = [one.start, one.head, one.tail, one.end]
    if isinstance(one.arguments, TaggedArguments):
        texts += [one.arguments.key, one.arguments.value_end + one.arguments.after]
    pieces = [piece for text in texts for piece in _PLACEHOLDER.split(text)]
    found = [piece for piece in pieces if piece in output]
    return len(found) - len(pieces), sum(map(len, found))


def _parse(
    sample: Sample, reasoning: ReasoningFormat, tool_format: ToolFormat | None
) -> list[MessagePart]:
    config = ParserConfig(
        reasoning,
        tool_format=tool_format,
        functions=_SCHEMAS if tool_format else {},
        section=reasoning.section_after(sample.prompt),
    )
    return parse_text(config, sample.output)
