"""A checkpoint's `response_template`, converted to a description."""

import ast
import json
from importlib.metadata import distribution

import pytest
from transformers.utils.chat_parsing import parse_response

from outrider_router.outputs.chat_parser import ParserConfig, parse_text
from outrider_router.outputs.formats.response_template import from_response_template


@pytest.fixture(scope="module")
def published():
    """trl's, from its source: importing it would load torch."""
    source = distribution("trl").locate_file("trl/chat_template_utils.py").read_text()
    names = {"_SUPPORTS_PARSE_RESPONSE_TOOLS": True}
    for node in ast.parse(source).body:
        text = ast.unparse(node)
        is_wanted = any(word in text for word in ("start_anchor", "_LFM2", "_XML_INLINE"))
        if is_wanted and isinstance(node, ast.Assign | ast.For):
            exec(text, names)
    return names


@pytest.mark.parametrize(
    ("family", "tools", "reasoning"),
    [
        ("qwen3", "hermes", "deepseek_r1"),
        ("qwen3_5", "qwen3_xml", "deepseek_r1"),
        ("nemotron_3", "qwen3_xml", "deepseek_r1"),
        ("glm4moe", "glm45", "deepseek_r1"),
        ("llama3", "llama3_json", None),
        ("gptoss", "openai", "openai_gptoss"),
        ("lfm2_2_5_v3", "lfm2", "deepseek_r1"),
        ("gemma4", "gemma4", "gemma4"),
        ("deepseekv3", "deepseek_v3", "deepseek_r1"),
        ("deepseekv3_v5", "deepseek_v31", "deepseek_r1"),
        ("deepseek_r1_distill", None, "deepseek_r1"),
    ],
)
def test_a_published_one_gives_its_familys_formats(published, family, tools, reasoning):
    found = from_response_template(published[f"{family}_template"])
    assert [one and one.name for one in found] == [tools, reasoning]


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
WHOLE = {"type": "function", "function": "{content}"}
TAGS = {"tag_pattern": r'<arg id="(?P<key>\w+)">(?P<value>.*?)</arg>'}


@pytest.mark.parametrize(
    ("field", "call"),
    [
        (
            {"open": "<do>", "content": "json", "transform": WHOLE},
            '<do>{"name": "f", "arguments": {"s": "a"}}</do>',
        ),
        (
            {"open_pattern": r"<do>\s*(?P<name>\w+):", "content": "json", "transform": NAMED},
            '<do> f:{"s": "a"}</do>',
        ),
        (
            {"open_pattern": r"<do>(?P<name>\w+)\n", "transform": NAMED}
            | {"content": "xml-inline", "content_args": TAGS},
            '<do>f\n<arg id="s">a</arg></do>',
        ),
    ],
)
def test_an_unknown_format_is_read_as_transformers_reads_it(field, call):
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": field | {"close": "</do>", "repeats": True},
        "content": {"close": "<end>"},
    }
    spec, text = {"start_anchor": "<bot>", "fields": fields}, f"<hm>So.</hm>On it.{call}{call}"
    tool_format, reasoning = from_response_template(spec)
    thought, said, *calls = parse_text(ParserConfig(reasoning, tool_format, {"f": {}}), text)
    expected = parse_response(text, spec, prefix="<bot>")
    assert (thought.text, said.text) == (expected["thinking"], expected["content"])
    assert [{"name": one.name, "arguments": json.loads(one.arguments)} for one in calls] == [
        one["function"] for one in expected["tool_calls"]
    ]


@pytest.mark.parametrize(
    "spec",
    [
        "text",
        {"fields": {"tool_calls": 3, "thinking": [1]}},
        {"fields": {"tool_calls": {"open": "<do>", "close": "</do>", "content": "kv-lines"}}},
        {"fields": {"thinking": {"open_pattern": r"\d+", "close": "</hm>"}}},
    ],
)
def test_what_cannot_be_described_gives_no_format(spec):
    assert from_response_template(spec) == (None, None)
