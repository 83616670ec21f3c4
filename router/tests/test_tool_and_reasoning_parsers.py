"""Reasoning and tool calls in each family's format, without a server."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import settings
from llguidance import LLMatcher, LLTokenizer

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.json_schema.keywords import FORMATS
from outrider_router.inputs.structured_output.grammar import (
    from_choices,
    from_json_schema,
    from_regex,
)
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.chat_events import Reasoning, Text, message_parts
from outrider_router.outputs.detokenizer import Detokenizer

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
SCHEMAS = {
    "set_lamp": {"properties": {"on": {"type": "boolean"}}, "required": ["on"]},
    "set.colour": {
        "type": "object",
        "properties": {"to": {"$ref": "#/$defs/colour"}},
        "required": ["to"],
        "$defs": {"colour": {"type": "string", "maxLength": 4}},
    },
    "wait": None,
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
BASE = GenerateRequest([], pb.Sampling())
HELLO = [{"role": "user", "content": "Hello"}]


def load(folder, template, kind="with_markers"):
    tiny_tokenizers.save(getattr(tiny_tokenizers, kind)(), folder, chat_template=template)
    tokenizer = ModelTokenizer(folder)
    return tokenizer, ChatTemplate(tokenizer, folder, None)


def any_tokens(rendered, tokenizer, seed, lead=""):
    """An output that the chat's grammar allows, as the router would decode it."""
    matcher = LLMatcher(
        LLTokenizer(tokenizer.to_json(), None, tiny_tokenizers.EOS),
        rendered.request.sampling.grammar,
    )
    output = Detokenizer(
        tokenizer.vocabulary,
        max_tokens=3000,
        eos_ids={tiny_tokenizers.EOS},
        stops=(),
        keep_stop=False,
        visible_ids=rendered.request.visible_ids,
        parser=rendered.request.new_parser and rendered.request.new_parser(),
    )
    draw, forced, tokens = random.Random(seed), tokenizer.encode(lead, add_special_tokens=False), []
    while True:
        (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
        tokens.append(output.add(forced.pop(0) if forced else int(draw.choice(allowed)), 0))
        assert matcher.consume_token(tokens[-1].id), matcher.get_error()
        if tokens[-1].finish:
            return tokens


def any_output(*arguments):
    return "".join(token.text for token in any_tokens(*arguments))


@pytest.mark.parametrize("kind", ["with_markers", "byte_level"])
@pytest.mark.parametrize("family", [*tiny_tokenizers.TOOL_TEMPLATES, "none"])
def test_any_forced_call_is_read_back_and_fits_its_schema(tmp_path, family, kind):
    """Whether or not the format's markers are single tokens, and after open reasoning."""
    source = tiny_tokenizers.TOOL_TEMPLATES.get(family, tiny_tokenizers.TEMPLATE)
    tokenizer, template = load(tmp_path, source, kind)
    assert (template.formats.tools is None) == (family == "none")
    names, counts = set(), set()
    for seed in range(20):
        thinks = seed % 2 == 1 and family != "none"
        rendered = Chat(template, HELLO, TOOLS, list(SCHEMAS), variables={"think": thinks}).render(
            BASE
        )
        tokens = any_tokens(rendered, tokenizer, seed, "A {lamp}?</think>" if thinks else "")
        parts = message_parts(event for token in tokens for event in token.events)
        assert parts[:thinks] == [Reasoning("A {lamp}?")] * thinks
        calls = [(call.name, call.arguments) for call in parts[thinks:]]
        counts.add(len(calls))
        for name, arguments in calls:
            names.add(name)
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"maxProperties": 0})
    assert names == set(SCHEMAS)
    assert min(counts) == 1
    assert (max(counts) > 1) == (family not in ("llama 3", "none"))


def test_with_tools_and_a_format_the_answer_is_a_call_or_fits_the_format(tmp_path):
    tokenizer, template = load(tmp_path, tiny_tokenizers.TOOL_TEMPLATES["hermes"])
    rendered = Chat(template, HELLO, TOOLS, output_format=from_regex("yes")).render(BASE)
    starts = {any_output(rendered, tokenizer, seed)[:11] for seed in range(12)}
    assert starts == {"yes", "<tool_call>"}


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("hermes", '{"of": "cat"}}\n</tool_call>[tool] 12 kg (call_1)'),
        ("mistral", '"arguments": {"of": "cat"}}][tool] 12 kg'),
        ("granite 3", '<|tool_call|>[{"name": "weigh", "arguments": {"of": "cat"}}][tool] 12 kg'),
        (
            "none",
            '"weigh", "parameters": {"of": "cat"}}<|end|>[user] The function returned: 12 kg',
        ),
    ],
)
def test_calls_and_results_reach_the_prompt(tmp_path, family, written):
    _, template = load(
        tmp_path, tiny_tokenizers.TOOL_TEMPLATES.get(family, tiny_tokenizers.TEMPLATE)
    )
    call = {"id": "call_1", "function": {"name": "weigh", "arguments": '{"of": "cat"}'}}
    history = [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "12 kg", "tool_call_id": "call_1"},
    ]
    text = Chat(template, history).render(BASE).prompt.text
    assert written in text
    assert ("call_1" in text) == (family in ("hermes", "granite 3"))  # Mistral's have nine letters


def test_reasoning_that_the_caller_asks_for_may_come_before_a_format(tmp_path):
    tokenizer, template = load(tmp_path, tiny_tokenizers.TOOL_TEMPLATES["hermes"])
    chat = Chat(
        template, HELLO, output_format=from_regex("yes"), variables={"enable_thinking": True}
    )
    tokens = any_tokens(chat.render(BASE), tokenizer, 0, "<think>Hm.</think>")
    parts = message_parts(event for token in tokens for event in token.events)
    assert parts == [Reasoning("Hm."), Text("yes")]


def test_choosing_a_tool_never_waits_for_reasoning(tmp_path):
    tokenizer, template = load(tmp_path, tiny_tokenizers.TEMPLATE + "<think>")
    rendered = Chat(template, HELLO, TOOLS[:1]).render(BASE)
    assert rendered.prompt.text.rstrip().endswith("</think>")
    answers = {any_output(rendered, tokenizer, seed) for seed in range(12)}
    assert answers == {'{"name": "set_lamp"', '{"name": "no_tool"'}


def test_a_tool_that_lists_no_properties_may_take_any(tmp_path):
    tokenizer, template = load(tmp_path, tiny_tokenizers.TEMPLATE)
    tool = {"function": {"name": "f", "parameters": {"type": "object"}}}
    call = '{"name": "f", "parameters": {"a": 1}}'
    assert any_output(Chat(template, HELLO, [tool], ["f"]).render(BASE), tokenizer, 0, call) == call


LABELS = [f"label {number}" for number in range(5000)]


@pytest.mark.parametrize(
    ("part", "fits"),
    [
        (
            from_json_schema(
                {
                    "properties": {"a": {"const": 1}},
                    "required": ["a"],
                    "additionalProperties": False,
                }
            ),
            lambda text: json.loads(text) == {"a": 1},
        ),
        (
            from_json_schema({"type": "string", "format": "path", "maxLength": 2}),
            lambda text: isinstance(json.loads(text), str),
        ),
        (
            from_json_schema({"const": {"format": "path"}}),
            lambda text: json.loads(text) == {"format": "path"},
        ),
        (
            from_json_schema(
                {
                    "anyOf": [
                        {"type": "string", "format": name, "maxLength": 40}
                        for name in sorted(FORMATS)
                    ]
                }
            ),
            lambda text: isinstance(json.loads(text), str),
        ),
        (from_choices(LABELS), LABELS.__contains__),
        (
            from_json_schema({"enum": ["<tool_call>[ARGS]"]}),
            lambda text: json.loads(text) == "<tool_call>[ARGS]",
        ),
        (from_choices(["[ARGS]"]), "[ARGS]".__eq__),
        (from_choices([""]), "".__eq__),
        (from_regex("<tool_call>a</think><s>"), "<tool_call>a</think><s>".__eq__),
    ],
)
def test_formats_as_people_write_them_are_enforced(tmp_path, part, fits):
    tokenizer, template = load(tmp_path, tiny_tokenizers.TEMPLATE)
    rendered = Chat(template, HELLO, output_format=part).render(BASE)
    for seed in range(4):
        assert fits(any_output(rendered, tokenizer, seed))
