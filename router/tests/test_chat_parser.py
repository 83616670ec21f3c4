"""The chat parser on every format: whole, at any split, cut off, and given sloppy output."""

import json
import random
import re

import pytest

from outrider_router.errors import GenerationError
from outrider_router.outputs.chat_events import (
    Reasoning,
    Text,
    ToolCall,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    message_parts,
)
from outrider_router.outputs.chat_parser import ParserConfig
from outrider_router.outputs.formats.catalog import REASONING_FORMATS, THINK, TOOL_FORMATS
from outrider_router.outputs.formats.description import Section, markers_in
from outrider_router.outputs.formats.writer import write_calls

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "number"}, "o": {"type": "object"}}
FUNCTIONS = {"f": {"properties": PROPERTIES}, "g.h-i": None}
PIECES = [*"ab \n\t\"'\\{}[](),:=<>/é語😀", "007", "true", "    x", "</parameter> x", "<think>"]
every_format = pytest.mark.parametrize("name", TOOL_FORMATS)


def config_for(name, *, with_tokens=False, **fields):
    """`name` is a tool format's, or that and a reasoning format's with a space between."""
    tools, _, reasoning = name.partition(" ")
    tool_format = TOOL_FORMATS.get(tools)
    reasoning = REASONING_FORMATS.get(reasoning) or tool_format.reasoning or THINK
    markers = (*reasoning.markers, *(tool_format.markers if tool_format else ()))
    markers = [m for m in markers if "DSML" not in m or "<" not in m]
    tokens = {marker: i for i, marker in enumerate(markers)} if with_tokens else {}
    return ParserConfig(
        reasoning, tool_format, fields.pop("functions", FUNCTIONS), tokens, **fields
    )


def split(config, text, share, draw=random):
    """Tokens: each marker that is one, and the rest cut at this share of its places."""
    markers = "|".join(map(re.escape, config.added_tokens)) or "(?!)"
    for index, part in enumerate(re.split(f"({markers})", text)):
        if index % 2:
            yield config.added_tokens[part], part
        elif part:
            places = [0, *(i for i in range(1, len(part)) if draw.random() < share)]
            yield from ((None, part[a:b]) for a, b in zip(places, [*places[1:], None], strict=True))


def events_of(config, tokens, *, is_cut=False):
    parser = config.parser_factory()()
    events = [event for token in tokens for event in parser.feed(*token)]
    events += parser.finish(is_cut=is_cut)
    kinds = {ToolCallStart: "(", ToolCallArguments: "a", ToolCallEnd: ")"}
    assert re.fullmatch(r"(t|\(a*\))*", "".join(kinds.get(type(e), "t") for e in events))
    assert all(getattr(event, "text", "some").encode() for event in events)
    return events


def plain(events):
    return [
        (part.name, json.loads(part.arguments)) if isinstance(part, ToolCall) else part
        for part in message_parts(events)
    ]


def parse(name, text, **fields):
    """The parts, which must be the same however `text` is split, with marker tokens or none."""
    results, draw = [], random.Random(0)
    for with_tokens in (False, True):
        config = config_for(name, with_tokens=with_tokens, **fields)
        results += [plain(events_of(config, split(config, text, s, draw))) for s in (0, 0.3, 1)]
    assert results == [results[0]] * 6
    return results[0]


def any_string(draw):
    return "".join(draw.choices(PIECES, k=draw.randrange(8)))


def any_value(draw, depth=2):
    kind = draw.randrange(4 if depth else 2)
    if kind < 2:
        return any_string(draw) if kind else draw.choice([True, False, None, 0, -1.5e-7, 10**20])
    values = [any_value(draw, depth - 1) for _ in range(draw.randrange(3))]
    return values if kind == 2 else {f"k {i}": value for i, value in enumerate(values)}


def turn(name, calls, thought="", said=""):
    config = config_for(name)
    reasoning, text = config.reasoning, write_calls(config.tool_format, calls)
    if said:
        text = (
            reasoning.answer_start + said + (reasoning.end if reasoning.channels else "\n") + text
        )
    return f"{reasoning.start}{thought}{reasoning.end}{text}" if thought else text


@every_format
def test_calls_keep_their_types_and_white_space_at_any_split(name):
    draw, tool_format = random.Random(name), TOOL_FORMATS[name]
    for _ in range(6):
        arguments = {"s": any_string(draw), "n": draw.random(), "o": {"a": any_value(draw)}}
        calls = [("f", arguments), ("g.h-i", {}), ("f", {"s": "007"})]
        calls = calls[: draw.randint(1, 3) if tool_format.separator is not None else 1]
        said = "On it." if tool_format.start_token or tool_format.reasoning else ""
        expected = [Reasoning("Hm, a <b>."), *[Text(said)] * bool(said), *calls]
        assert parse(name, turn(name, calls, "Hm, a <b>.", said)) == expected


@every_format
def test_a_long_string_streams(name):
    config = config_for(name, with_tokens=True)
    text, parser = turn(name, [("f", {"s": "word " * 20 + "HERE"})]), config.parser_factory()()
    events = [e for t in split(config, text.partition("HERE")[0], 0.3) for e in parser.feed(*t)]
    assert "".join(event.text for event in events[1:]).endswith('"' + "word " * 20)


@every_format
def test_a_cut_call_is_neither_whole_nor_text(name):
    config, call = config_for(name, with_tokens=True), ("f", {"s": "a\nb", "n": 12})
    tokens = list(split(config, turn(name, [call]), 1))
    results = [plain(events_of(config, tokens[:n], is_cut=True)) for n in range(len(tokens) + 1)]
    # Until it has a marker or a tool's name, it may as well be text.
    undecided = dict.fromkeys(["llama3_json", "llama4_json", "pythonic"], 3)
    undecided |= {"phi4_mini_json": 10, "muse": 4, "inkling": 2}
    assert all(parts in ([], [call]) for parts in results[undecided.get(name, 2) :])
    assert results[-1] == [call]


@every_format
def test_a_call_that_the_model_breaks_off_comes_back_as_text(name):
    text = turn(name, [("f", {"n": 1, "s": "some HERE"})]).partition(" HERE")[0]
    assert parse(name, text) == [Text(text.lstrip())]


@every_format
@pytest.mark.parametrize("whole", [0, 1])
def test_a_malformed_call_begins_only_once(name, whole):
    config = config_for(name)
    text = turn(name, [("f", {})] * whole + [("f", {"s": "HERE"})]).partition("HERE")[0]
    ends = [e for e in events_of(config, split(config, text, 1)) if isinstance(e, ToolCallEnd)]
    assert [end.is_whole for end in ends] == [True] * whole + [False]


@every_format
def test_damaged_output_reads_the_same_at_any_split(name):
    draw = random.Random(name)
    for with_tokens in (False, True) * 6:
        config = config_for(name, with_tokens=with_tokens)
        text = turn(name, [("f", {"s": "a b", "o": {"a": [1, "x"]}}), ("g.h-i", {})], "Hm.", "So.")
        for _ in range(draw.randint(1, 3)):
            at, extra = draw.randrange(len(text)), draw.choice([*PIECES, *markers_in(text), ""])
            text = text[:at] + extra + text[at + draw.choice([0, 1, 12]) :]
        whole, streamed = (plain(events_of(config, split(config, text, s))) for s in (0, 1))
        assert whole == streamed, text


@every_format
def test_only_the_first_call_counts_unless_parallel_ones_are_allowed(name):
    calls = [("f", {"n": 1}), ("f", {"n": 2})]
    assert parse(name, turn(name, calls), parallel_calls=False) == calls[:1]


A, G = ("f", {"s": "a"}), ("g.h-i", {})
JSON_A, JSON_G = '{"name": "f", "arguments": {"s": "a"}}', '{"name": "g.h-i", "arguments": {}}'
XML_A = "<tool_call>\n<function=f>\n<parameter=s>\na\n</parameter>\n</function>\n</tool_call>"
HARMONY_A = '<|channel|>commentary to=functions.f<|message|>{"s": "a"}<|call|>'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"<tool_call>{JSON_G}</tool_call> Done.", [G, Text("Done.")]),
        ("hermes", '<tool_call>{"arguments": {"s": "a"}, "name": "f"}', [A]),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"s\": \"a\"}"}', [A]),
        ("hermes", '<tool_call>{"name": "g.h-i"}</tool_call>', [G]),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}', [("other", {})]),
        ("hermes", f"<tool_call>{JSON_A[:-1]}\n</tool_call><tool_call>{JSON_G}}}", [A, G]),
        ("hermes", f"<tool_call>{JSON_A}\n{JSON_G}</tool_call>", [A, G]),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {'s': 'a',}}", [A]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"s": "\n\\d"}}',
            [("f", {"s": "\n\\d"})],
        ),
        ("hermes", f'<tool_call>{JSON_G}</tool_call>\n{{"name": "B"}}', [G, Text('{"name": "B"}')]),
        ("mistral", r'[TOOL_CALLS]f{"s": "\ud83d\uDE00 \ud83d"}', [("f", {"s": r"😀 \ud83d"})]),
        ("mistral_json", f'[TOOL_CALLS] [{JSON_A[:-1]}, "id": "a}}"}}, {JSON_G},]', [A, G]),
        ("mistral", '[TOOL_CALLS]f{"s": "a"}[TOOL_CALLS]g.h-i[CALL_ID]a1[ARGS]{}', [A, G]),
        ("llama3_json", f"<|python_tag|>{JSON_A}; {JSON_G}", [A, G]),
        ("llama3_json", '{"type": "function", "name": "g.h-i", "parameters": {}}', [G]),
        ("qwen3_xml", "<function=f><parameter=s>a</parameter></function></tool_call>", [A]),
        ("qwen3_xml", XML_A.replace("</parameter>\n", "") * 2, [A, A]),
        ("qwen3_xml", XML_A.replace("</function>", ""), [A]),
        ("qwen3_xml", XML_A.partition("</function>")[0], [A]),
        ("qwen3_xml", XML_A.replace("a\n", "a\n<parameter=n>\n1\n"), [("f", {"s": "a", "n": 1})]),
        ("qwen3_xml", XML_A.replace("a\n", "\n<parameter=x>\n"), [("f", {"s": "\n<parameter=x>"})]),
        ("glm45", "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>", [A]),
        ("glm47", "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>a</arg_value>\n", [A]),
        ("minimax_m2", "<invoke name=f><parameter name='s'>a</parameter></invoke>", [A]),
        ("gemma4", '<|tool_call>call:f{ s: "a" }<|tool_call>call:g.h-i<tool_call|>', [A, G]),
        ("pythonic", "<|python_start|>[f(s='''a''',), g.h-i()]<|python_end|>", [A, G]),
        ("pythonic", r"[f(o=(1, None), s='\x41\'')]", [("f", {"o": [1, None], "s": "A'"})]),
        ("lfm2", "<|tool_call_start|>[f(s='p('a', 'b')')]", [("f", {"s": "p('a', 'b')"})]),
        ("openai", ' to=functions.f<|channel|>commentary json<|message|>{"s": "a"}', [A]),
    ],
)
def test_other_spellings_and_sloppy_calls_are_read(name, text, expected):
    assert parse(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and </tool_call> so.\n"),
        ("hermes", f"a < b \n{JSON_A} <tool"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": nope}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "[1]"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "s": "a"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"o": ' + "[" * 2000),
        ("hermes", " Use <think> tags</think>"),
        ("hermes", " <thi"),
        ("glm47", "Write <tool_call> so, and <tool_call>"),
        ("qwen3_xml", "A <function=other></function> tag"),
        ("llama3_json", '{"name": "Ann", "age": 3}'),
        ("llama3_json", '{"name": "Ann", "parameters": {}}'),
        ("llama3_json", f"[1] Use {JSON_A}"),
        ("pythonic", "[print(a=1)]"),
        ("pythonic", "[f(1)]"),
        ("pythonic", "f(s='a') is a call"),
        ("openai", "No header at all."),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert parse(name, text) == [Text(text)]


HM, YES = Reasoning("Hm."), Text("Yes.")
ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.", "<|channel|>final<|message|>Yes."


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("none deepseek_r1", "\n<think>\nHm.\n</think>\n\nYes. ", [HM, Text("Yes. ")]),
        ("none deepseek_r1", "<think>\n\n</think>\n\nYes.", [YES]),
        ("none deepseek_r1", "</think>\n\nYes.", [YES]),
        ("none mistral", "[THINK]Hm.[/THINK]Yes.[THINK]Hm.", [HM, YES, HM]),
        ("none gemma4", "<|channel>thought\nHm.\n<channel|>Yes.", [HM, YES]),
        ("none openai_gptoss", f"{ANALYSIS}<|end|><|start|>assistant{FINAL}<|return|>", [HM, YES]),
        ("none openai_gptoss", f"{ANALYSIS}{FINAL}<|end|><|start|>assistant", [HM, YES]),
        ("none muse", " to=self<|message|>Hm.<|start|>assistant to=user<|message|>Yes.", [HM, YES]),
        ("none inkling", "<|content_thinking|>Hm.<|content_text|>Yes.<|end_message|>", [HM, YES]),
        ("openai", ANALYSIS + HARMONY_A, [HM, A]),
        ("qwen3_xml", f"<think>Hm.\n{XML_A}\n{XML_A}", [HM, A, A]),
        ("qwen3_xml", f"<think>Hm.\n{XML_A}\n</think>\n", [HM, A]),
        ("qwen3_xml", f"<think>{XML_A}? No.</think>Yes.", [Reasoning(f"{XML_A}? No."), YES]),
        ("qwen3_xml", f"<think>A <tool_call>.</think>{XML_A}", [Reasoning("A <tool_call>."), A]),
        ("qwen3_xml", f"<think>{XML_A[:38]}</think>{XML_A}", [Reasoning(XML_A[:38]), A]),
        ("mistral mistral", '[THINK]Hm.[TOOL_CALLS]f[ARGS]{"s": "a"}', [HM, A]),
        ("gemma4 gemma4", '<|channel>thought\nHm.<|tool_call>call:f{s:<|"|>a<|"|>}', [HM, A]),
    ],
)
def test_each_section_goes_to_its_field_even_if_one_is_left_open(name, text, expected):
    assert parse(name, text) == expected


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_the_prompt_may_open_the_reasoning_or_close_it(name):
    reasoning = REASONING_FORMATS[name]
    turn_start = reasoning.channels.message_start if reasoning.channels else ""
    prompt = f"Is {reasoning.start} a tag?{turn_start}"
    closing = reasoning.end + reasoning.answer_start
    assert reasoning.section_after(prompt) is Section.START
    section = reasoning.section_after(prompt + reasoning.start)
    assert parse(f"none {name}", f"Hm.{closing}Yes.", section=section) == [HM, YES]
    section = reasoning.section_after(prompt + reasoning.start + closing)
    assert (section, parse(f"none {name}", "Yes.", section=section)) == (Section.ANSWER, [YES])


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_reasoning_tokens_are_counted_with_their_markers(name):
    config = config_for(f"none {name}", with_tokens=True)
    reasoning, parser = config.reasoning, config.parser_factory()()
    thought = list(split(config, f"{reasoning.start}Hm.{markers_in(reasoning.end[:15])[0]}", 1))
    whole = f"{reasoning.start}Hm.{reasoning.end}{reasoning.answer_start}Yes."
    for token in split(config, whole, 1):
        parser.feed(*token)
    assert parser.reasoning_tokens == len(thought)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>\nHm.\n</think>\n\n    if a:\n", [HM, Text("    if a:\n")]),
        ("<think>\n\n\tHm.</think> Yes.", [Reasoning("\tHm."), YES]),
        (f"{XML_A}\n{XML_A}\nYes.", [A, A, YES]),
        (f"One.\n{XML_A}\n{XML_A}\n\nTwo.", [Text("One."), A, A, Text("\n\nTwo.")]),
        (f"One. {XML_A}{XML_A}Two.", [Text("One."), A, A, Text(" Two.")]),
        (f"One.{XML_A} Two.", [Text("One."), A, Text(" Two.")]),
        (f"One.\n{XML_A}\n", [Text("One."), A]),
    ],
)
def test_indentation_stays_and_so_does_the_space_between_two_texts(text, expected):
    assert parse("qwen3_xml", text) == expected


@pytest.mark.parametrize("name", ["hermes", "none deepseek_r1"])
@pytest.mark.parametrize("text", ["End with </think>.", "`</think>`", '{"end": "</think>"}'])
def test_a_marker_that_the_answer_quotes_stays(name, text):
    assert parse(name, f"<think>Hm.</think>{text}") == [HM, Text(text)]


@pytest.mark.parametrize("label", ["th", "thought"])
def test_a_cut_within_the_label_of_reasoning_leaks_nothing(label):
    config = config_for("none gemma4", with_tokens=True)
    assert events_of(config, split(config, f"<|channel>{label}", 0), is_cut=True) == []


def test_reasoning_that_is_continued_keeps_its_first_space():
    fields = {"section": THINK.section_after("<think>It", "<think>It"), "continues_message": True}
    assert parse("hermes", " is.</think>Yes.", **fields) == [Reasoning(" is."), YES]


def test_a_model_that_loops_on_the_start_of_a_call_loses_no_text():
    config, text = config_for("qwen3_xml"), "<tool_call><function=f><parameter=x>" * 400
    events = events_of(config, [(None, text)])
    assert plain(events) == [Text(text)]
    assert sum(isinstance(event, ToolCallStart) for event in events) < 20  # each reads to the end


def test_text_that_only_spells_a_token_stays_text_and_a_stray_token_goes():
    config, text = config_for("hermes", with_tokens=True), f"<think>Hm</think><tool_call>{JSON_A}"
    assert plain(events_of(config, [(None, text)])) == [Text(text)]
    assert plain(events_of(config, split(config, "Ye</tool_call>s.</think>", 0))) == [YES]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'k': [1, None]}", {"k": [1, None]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "007", "007"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.10", "1.10"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({}, '"quoted"', '"quoted"'),
        ({}, str([1] * 40), [1] * 40),
        ({}, "1" * 80, "1" * 80),
    ],
)
def test_an_untyped_value_gets_its_type_from_the_schema(schema, written, value):
    definitions = {"code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    functions = {"f": {"properties": {"s": schema}, "$defs": definitions}}
    text = XML_A.replace("\na\n", f"\n{written}\n")
    ((_, arguments),) = parse("qwen3_xml", text, functions=functions)
    assert (arguments["s"], type(arguments["s"])) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "is_enforced"),
    [(XML_A, False), (f"<think>Hm.{XML_A}", True), (XML_A.removeprefix("<tool_call>"), True)],
)
def test_a_strict_call_that_no_grammar_has_held_is_validated(text, is_enforced):
    fields = {"strict_is_enforced": is_enforced}
    assert parse("qwen3_xml", text, strict={"f": {"required": ["s"]}}, **fields)[-1] == A
    with pytest.raises(GenerationError, match="does not fit its strict schema"):
        parse("qwen3_xml", text, strict={"f": {"required": ["n"]}}, **fields)
