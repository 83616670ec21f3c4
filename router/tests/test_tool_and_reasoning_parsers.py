"""Reasoning and tool calls in each family's format, without a server."""

import json
import random

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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
from outrider_router.outputs import tool_formats as formats
from outrider_router.outputs.detokenizer import Detokenizer
from outrider_router.outputs.reasoning_parser import ReasoningParser
from outrider_router.outputs.tool_parser import ToolParser

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
ARGS = '{"say": "a } \\" {", "deep": {"x": [1]}}'
F, G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGS), ("g", "{}")]


def cut(text, draw):
    """Whole, a character at a time, or at random places."""
    share = draw.choice([0, 0.3, 1])
    places = [0, *(i for i in range(1, len(text)) if draw.random() < share), len(text)]
    return [(text[a:b], b == len(text)) for a, b in zip(places, places[1:], strict=False)]  # noqa: RUF007


def read_calls(parser, pieces):
    content, calls = "", []
    for piece, last in pieces:
        for item in parser.feed(piece, last=last):
            if isinstance(item, str):
                content += item
            elif item.name is not None:
                assert item.index == len(calls)
                calls.append((item.name, item.arguments))
            else:
                calls[item.index] = (calls[item.index][0], calls[item.index][1] + item.arguments)
    return content, calls


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (
            formats.HERMES,
            f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n",
            "On it.",
            BOTH,
        ),
        (formats.HERMES, f"<tool_call>{G}</tool_call> Done.", "Done.", BOTH[1:]),
        (
            formats.HERMES,
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}',
            "",
            [("f", '{"a": 1}')],
        ),
        (formats.HERMES, '<tool_call>{"name": "f", "arguments": "{}"}', "", [("f", "{}")]),
        (formats.HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (formats.HERMES, '<tool_call>{"name": "f", "arguments": {"a', "", [("f", '{"a')]),
        (formats.HERMES, f"<tool_call>{F[:-1]}\n</tool_call><tool_call>{G}</tool_call>", "", BOTH),
        (
            formats.HERMES,
            f'<tool_call>{G}</tool_call>\n{{"name": "Bob"}}',
            '{"name": "Bob"}',
            BOTH[1:],
        ),
        (formats.HERMES, "Write <tool_call> so.", "Write <tool_call> so.", []),
        (formats.HERMES, '<tool_call>{"nam', '<tool_call>{"nam', []),
        (formats.HERMES, f"a < b \n{F} <tool", f"a < b \n{F} <tool", []),
        (formats.MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        (formats.MISTRAL, f'[TOOL_CALLS][{F[:-1]}, "id": "abc}}"}}]', "", BOTH[:1]),
        (
            formats.MISTRAL_WITH_ARGS,
            f"Hm.[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}",
            "Hm.",
            BOTH,
        ),
        (formats.GRANITE_3, f"<|tool_call|>[{F},\n{G}]", "", BOTH),
        (formats.BARE_JSON, f' {{"name": "f", "parameters": {ARGS}}}; {G}', "", BOTH),
        (formats.BARE_JSON, '{"type": "function", "name": "g", "parameters": {}}', "", BOTH[1:]),
        (formats.BARE_JSON, '{"name": "Ann", "age": 3}', '{"name": "Ann", "age": 3}', []),
        (formats.BARE_JSON, f"[1] Use {G}", f"[1] Use {G}", []),
    ],
)
@seeded
@given(draw=st.randoms(use_true_random=True))
def test_calls_are_found_however_the_text_is_cut(tool_format, text, content, calls, draw):
    parser = ToolParser(tool_format, {"f", "g"}, parallel=True)
    assert read_calls(parser, cut(text, draw)) == (content, calls)


def test_only_the_first_call_counts_unless_parallel_ones_are_allowed():
    parser = ToolParser(formats.MISTRAL, {"f", "g"}, parallel=False)
    assert read_calls(parser, [(f"[TOOL_CALLS][{F}, {G}]", True)]) == ("", BOTH[:1])


@pytest.mark.parametrize(
    ("starts_in_reasoning", "text", "expected"),
    [
        (False, "\n<think>\nHm, a <b>.\n\nSo.\n</think>\n\nYes. ", ("Hm, a <b>.\n\nSo.", "Yes. ")),
        (True, "Hm.</think>Yes.", ("Hm.", "Yes.")),
        (False, "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        (False, "<think>Cut sh", ("Cut sh", "")),
        (False, " Use <think> tags</think>", ("", " Use <think> tags</think>")),
        (False, " <thi", ("", " <thi")),
    ],
)
@seeded
@given(draw=st.randoms(use_true_random=True))
def test_reasoning_is_split_off_however_the_text_is_cut(starts_in_reasoning, text, expected, draw):
    parser = ReasoningParser(starts_in_reasoning=starts_in_reasoning)
    parts = [parser.feed(piece, last=last) for piece, last in cut(text, draw)]
    assert tuple(map("".join, zip(*parts, strict=True))) == expected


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


def any_output(rendered, tokenizer, seed, lead=""):
    """A text that the chat's grammar allows, as the router would decode it."""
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
    )
    draw, forced, text = random.Random(seed), tokenizer.encode(lead, add_special_tokens=False), ""
    while True:
        (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
        token = output.add(forced.pop(0) if forced else int(draw.choice(allowed)), 0)
        assert matcher.consume_token(token.id), matcher.get_error()
        text += token.text
        if token.finish:
            return text


@pytest.mark.parametrize("kind", ["with_markers", "byte_level"])
@pytest.mark.parametrize("family", [*tiny_tokenizers.TOOL_TEMPLATES, "none"])
def test_any_forced_call_is_read_back_and_fits_its_schema(tmp_path, family, kind):
    """Whether or not the format's markers are single tokens, and after open reasoning."""
    source = tiny_tokenizers.TOOL_TEMPLATES.get(family, tiny_tokenizers.TEMPLATE)
    tokenizer, template = load(tmp_path, source, kind)
    assert (template.tool_format is None) == (family == "none")
    names, counts = set(), set()
    for seed in range(20):
        thinks = seed % 2 == 1 and family != "none"
        rendered = Chat(template, HELLO, TOOLS, list(SCHEMAS), variables={"think": thinks}).render(
            BASE
        )
        text = any_output(rendered, tokenizer, seed, "A {lamp}?</think>" if thinks else "")
        reasoning, text = rendered.request.new_parser().reasoning.feed(text, last=True)
        content, calls = read_calls(rendered.request.new_parser().tools, [(text, True)])
        assert (reasoning, content) == ("A {lamp}?" if thinks else "", "")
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
    text = any_output(chat.render(BASE), tokenizer, 0, "<think>Hm.</think>")
    assert ReasoningParser(starts_in_reasoning=False).feed(text, last=True) == ("Hm.", "yes")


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
