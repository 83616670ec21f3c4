"""Measures the CPU time that parsing a chat's output takes per token. See docs/benchmarks.md."""

import json
import re
import time

import click

from outrider_router.outputs.chat_events import Text, ToolCall, message_parts
from outrider_router.outputs.chat_parser import ParserConfig
from outrider_router.outputs.formats import catalog
from outrider_router.outputs.formats.description import ToolFormat

_PROSE = "The tide came in, and so we left.\n\n"
_CODE = 'if a < b:\n    print("so", items[0])\n'
_ITEM = {"id": 12, "tags": ["a", "b"], "done": False}
_PARAMETERS = {"properties": {"s": {"type": "string"}, "a": {"type": "array"}}}
_QUOTE = '<|"|>'

_HERMES = '<tool_call>\n{"name": "f", "arguments": {'
_XML, _XML_END = "<tool_call>\n<function=f>\n<parameter=", "\n</parameter>\n</function>"
# Each output is an opening, a part that is repeated, and a closing.
_CASES: dict[str, tuple[ToolFormat | None, str, str, str]] = {
    "text, no tools": (None, "", _PROSE, ""),
    "text, with tools": (catalog.HERMES, "", _PROSE, ""),
    "text, in a channel": (catalog.HARMONY, "<|channel|>final<|message|>", _PROSE, ""),
    "white space": (catalog.HERMES, "So", "\n \n", "."),
    "reasoning": (catalog.HERMES, "<think>", _PROSE, "</think>So."),
    "JSON string": (catalog.HERMES, _HERMES + '"s": "', json.dumps(_CODE)[1:-1], '"}}'),
    "JSON objects": (catalog.HERMES, _HERMES + '"a": [', f"{json.dumps(_ITEM)}, ", "1]}}"),
    "XML string": (catalog.QWEN_XML, _XML + "s>\n", _CODE, _XML_END),
    "XML objects": (catalog.QWEN_XML, _XML + "a>\n[", f"{json.dumps(_ITEM)}, ", "1]" + _XML_END),
    "Python string": (catalog.PYTHONIC, "[f(s='", repr(_CODE)[1:-1], "')]"),
    "Python objects": (catalog.PYTHONIC, "[f(a=[", f"{_ITEM}, ", "1])]"),
    "Gemma string": (catalog.GEMMA_4, "<|tool_call>call:f{s:" + _QUOTE, _CODE, _QUOTE + "}"),
    "many short calls": (catalog.QWEN_XML, "", f"{_XML}s>\nParis{_XML_END}\n</tool_call>\n", ""),
}


def microseconds_per_token(case: str, length: int, repeats: int) -> float:
    """The best of `repeats` runs over about `length` tokens."""
    tool_format, opening, part, closing = _CASES[case]
    reasoning = (tool_format and tool_format.reasoning) or catalog.THINK
    markers = (*reasoning.markers, *(tool_format.markers if tool_format else ()))
    ids = {marker: i for i, marker in enumerate(markers) if marker not in _XML_END}
    # About as a byte-level BPE splits: words with their space, and short runs of punctuation.
    token = re.compile("|".join([*map(re.escape, ids), r" ?\w+| ?[^\w\s<]{1,3}|\s{1,4}|<"]))
    text = opening + part * (length // len(token.findall(part))) + closing
    tokens = [(ids.get(piece), piece) for piece in token.findall(text)]
    new_parser = ParserConfig(reasoning, tool_format, {"f": _PARAMETERS}, ids).parser_factory()
    seconds = []
    for _ in range(repeats):
        start, parser = time.thread_time(), new_parser()
        events = [parser.feed(token_id, piece) for token_id, piece in tokens]
        events.append(parser.finish(is_cut=False))
        seconds.append(time.thread_time() - start)
    last = message_parts(event for some in events for event in some)[-1]
    if not isinstance(last, ToolCall if "f" in re.findall(r"\w+", opening + part) else Text):
        raise click.ClickException(f"{case}: the output was misread")
    return min(seconds) / len(tokens) * 1e6


@click.command(help=__doc__)
@click.option("--tokens", "lengths", multiple=True, default=[1_000, 100_000], show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(lengths: list[int], repeats: int) -> None:
    click.echo(f"| µs per token | {' | '.join(f'{length:,} tokens' for length in lengths)} |")
    click.echo("|---" * (1 + len(lengths)) + "|")
    for case in _CASES:
        times = (f"{microseconds_per_token(case, length, repeats):.1f}" for length in lengths)
        click.echo(f"| {case} | {' | '.join(times)} |")


if __name__ == "__main__":
    main()
