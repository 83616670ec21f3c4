"""In every format, whatever a grammar allows parses to valid calls, and the native form passes."""

import codecs
import json
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken

import tiny_tokenizers
from outrider_router.errors import GenerationError, InvalidRequestError
from outrider_router.inputs.chat.constraints import OutputRules
from outrider_router.inputs.chat.output_grammar import TurnFormat
from outrider_router.inputs.structured_output.grammar import from_json_schema, from_lark, from_regex
from outrider_router.outputs.chat_events import Reasoning, Text, ToolCall, message_parts
from outrider_router.outputs.chat_parser import ParserConfig
from outrider_router.outputs.formats.catalog import GEMMA_4_THOUGHT, THINK, TOOL_FORMATS
from outrider_router.outputs.formats.description import (
    MarkedStringArguments,
    Section,
    TaggedArguments,
)
from outrider_router.outputs.formats.writer import write_calls
from tiny_tokenizers import EOS


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


STRING, SMALL = {"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 12}
TREE = closed(["n"], n=SMALL, kids={"type": "array", "items": {"$ref": "#/$defs/tree"}})
SCHEMAS = {
    "get": closed(
        ["code", "n"],
        code=STRING,
        n=SMALL,
        on={"type": "boolean"},
        unit={"enum": ["007", "true", "a b"]},
        note={"anyOf": [STRING | {"minLength": 2, "maxLength": 5}, {"type": "null"}]},
    ),
    "get_text": closed(
        [],
        id=STRING | {"pattern": "^[a-c]{2}-\\d$|x/"},
        day=STRING | {"format": "date"},
        ratio={"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    ),
    "get-none": closed(),
    "nested": closed(
        [],
        tree={"$ref": "#/$defs/tree"},
        tags={"type": "array", "items": STRING, "minItems": 2, "maxItems": 3},
        pair={"type": "array", "prefixItems": [SMALL, {"const": {"a": [None]}}], "items": False},
        map={"type": "object", "additionalProperties": {"type": "boolean"}},
    )
    | {"$defs": {"tree": TREE}},
    "either": {"anyOf": [closed(k={"const": "a"}, x=SMALL), closed(k={"const": "b"}, y=STRING)]},
}
GOOD = [
    ("get", {"n": 7, "code": '  if a < b:\n\tprint("</b> é\\n")\n', "on": True, "note": None}),
    ("get", {"code": "", "n": 12, "unit": "007", "note": "<b>"}),
    ("get_text", {"id": "ab-1", "day": "2024-02-29", "ratio": 0.5}),
    ("get-none", {}),
    ("nested", {"tree": {"n": 3, "kids": [{"n": 4}]}, "tags": ["", "x"], "map": {"k": False}}),
    ("nested", {"pair": [3, {"a": [None]}]}),
    ("either", {"k": "b", "y": "7"}),
]
BAD = [
    ("get", {"code": "x"}),
    ("get", {"code": "x", "n": 13}),
    ("get", {"code": "x", "n": 7, "unit": "7"}),
    ("get", {"code": "x", "n": 7, "note": "x"}),
    ("get", {"code": "x", "n": 7, "more": "x"}),
    ("get_text", {"id": "ab-12"}),
    ("get_text", {"day": "2023-02-30"}),
    ("nested", {"tree": {"n": 3, "kids": [{}]}}),
    ("nested", {"tags": ["a"]}),
    ("either", {"k": "a", "y": "7"}),
    ("other", {}),
]
LIBRARY_SCHEMAS = json.loads((Path(__file__).parent / "library_schemas.json").read_text())
QUICK = {"hermes", "qwen3_xml", "glm47", "deepseek_v32", "gemma4", "pythonic", "openai"}
PATCH = r"""start: "*** Begin" LF line+ end  // a comment
end: "*** End" LF?
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""


class Model:
    """A format, with a tokenizer that has its markers as tokens or spells them out."""

    def __init__(self, name, has_markers):
        self.format = TOOL_FORMATS[name]
        self.reasoning = self.format.reasoning or (GEMMA_4_THOUGHT if "gemma" in name else THINK)
        self.tokenizer = tiny_tokenizers.byte_level()
        markers = {*self.format.markers, *self.reasoning.markers} if has_markers else set()
        # DSML's tags are text around one token, and the XML formats' inner tags are text.
        spelled = ("</function>", "</parameter>", "</invoke>", "<atem", "</atem")
        markers = sorted(m for m in markers if not m.startswith(spelled) and "DSML" not in m[2:])
        self.tokenizer.add_special_tokens([AddedToken(marker) for marker in markers])
        self.added = {one: self.tokenizer.token_to_id(one) for one in [*markers, "<|end|>"]}
        self.guided = LLTokenizer(self.tokenizer.to_str(), None, EOS)
        self.bytes = [self.guided.decode_bytes([i]) for i in range(self.guided.vocab_size)]
        # Walks should end, and try structure more than they try letters.
        self.weights = np.array([25.0 if text in b"\"']})<,/\n" else 1 for text in self.bytes])
        self.weights[[EOS, *self.added.values()]] = 60

    def chat(self, schemas=SCHEMAS, **fields):
        return Turn(self, schemas, **fields)

    def calls(self, *calls):
        return write_calls(self.format, calls)


class Turn:
    """The constraints and the parser of one request."""

    def __init__(self, model, schemas, section=Section.START, thinks=False, **fields):
        self.model = model
        turn = TurnFormat(model.format, model.reasoning, model.added, section, thinks, True)
        functions = {name: {"name": name, "parameters": one} for name, one in schemas.items()}
        defaults = {"required_tools": list(schemas), "strict_tools": set(schemas)}
        defaults |= {"custom_tools": {}, "output_format": None, "thinking_budget": None}
        rules = OutputRules(turn, functions, **defaults | fields)
        self.constraints = found = rules.constraints(grammars_enabled=True)
        self.matcher = LLMatcher(model.guided, found.grammar, log_level=0)
        assert not self.matcher.is_error(), self.matcher.get_error()
        self.parsing = ParserConfig(
            *(model.reasoning, model.format if schemas else None, schemas, model.added, section),
            strict=found.strict,
            strict_is_enforced=found.strict_is_enforced,
        )

    def ids(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False).ids

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*self.ids(text), EOS]
        )

    def walk(self, seed, start=""):
        """Random tokens to the output's end. In raw text, it often writes a closing tag."""
        matcher, draw, ids = self.matcher.deep_copy(), random.Random(seed), self.ids(start)
        assert matcher.consume_tokens(ids)
        syntax = self.model.format.arguments
        ends = [
            getattr(syntax, "value_end", getattr(syntax, "quote", "")),
            self.model.reasoning.end,
        ]
        while len(ids) < 3000:
            end = self.ids(draw.choice(ends))
            if end and draw.random() < 0.2 and matcher.validate_tokens(end) == len(end):
                chosen = end
            else:
                (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
                chosen = draw.choices(allowed.tolist(), self.model.weights[allowed])
            if chosen == [EOS]:
                assert not matcher.is_error(), matcher.get_error()
                return ids
            assert matcher.consume_tokens(chosen), matcher.get_error()
            ids += chosen
        return None

    def parse(self, ids):
        parser, events = self.parsing.parser_factory()(), []
        decoder, names = codecs.getincrementaldecoder("utf-8")(), self.model.tokenizer.id_to_token
        for token in ids:
            is_marker = token in self.model.added.values()
            text = names(token) if is_marker else decoder.decode(self.model.bytes[token])
            events += parser.feed(token, text)
        return message_parts([*events, *parser.finish(is_cut=False)])

    def read(self, text):
        parts = self.parse(self.ids(text))
        return [(p.name, json.loads(p.arguments)) if isinstance(p, ToolCall) else p for p in parts]


model_of = cache(Model)


@pytest.fixture(
    params=[
        pytest.param(
            (name, has_markers),
            id=f"{name}-{'tokens' if has_markers else 'spelled'}",
            marks=() if has_markers and name in QUICK else pytest.mark.slow,
        )
        for name in TOOL_FORMATS
        for has_markers in (True, False)
    ]
)
def model(request):
    return model_of(*request.param)


def test_a_forced_call_is_native_and_fits(model):
    turn = model.chat()
    for call in GOOD[model.format.arguments == TOOL_FORMATS["hermes"].arguments :]:
        assert turn.allows(model.calls(call)), call
        assert turn.read(model.calls(call)) == [call]
    for call in BAD:
        assert not turn.allows(model.calls(call)), call
    assert turn.allows(model.calls(*GOOD[1:3])) == (model.format.separator is not None)
    assert not turn.allows("No.")


@pytest.mark.parametrize(
    "is_forced", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["required", "auto"]
)
def test_any_walk_parses_to_calls_that_fit(model, is_forced):
    turn = model.chat(thinks=True, **{} if is_forced else {"required_tools": None})
    turn.parsing = replace(turn.parsing, strict={})  # so that the grammar alone is tested
    start = "" if is_forced else model.calls(("get", {})).partition("get")[0] + "get"
    walks = list(filter(None, (turn.walk(seed, start) for seed in range(2))))
    assert walks
    for ids in walks:
        parts = [part for part in turn.parse(ids) if not isinstance(part, Reasoning)]
        calls = [part for part in parts if isinstance(part, ToolCall)]
        if is_forced or model.format.start_token:
            assert calls == parts != [], model.tokenizer.decode(ids, False)
        for call in calls:
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            arguments = json.loads(call.arguments)
            jsonschema.validate(arguments, SCHEMAS[call.name], format_checker=checker)


def test_under_auto_text_is_free_and_only_strict_tools_are_held(model):
    schemas = {name: SCHEMAS[name] for name in ("get", "get_text")}
    turn = model.chat(schemas, thinks=True, required_tools=None, strict_tools={"get"})
    reasoning, tools = model.reasoning, model.format
    thought = f"{reasoning.start}So.{reasoning.end}"
    words = f'{reasoning.answer_start}[a < b] {{"name": "Ann"}}{reasoning.answer_end}'
    for lead in ("", thought):
        assert turn.allows(lead + words)
        assert turn.allows(lead + model.calls(GOOD[1]))
        assert turn.allows(lead + model.calls(("get_text", {"id": 7, "other": ["x"]})))
        assert not turn.allows(lead + model.calls(BAD[1]))
    if channels := reasoning.channels:
        said = f"{channels.preamble_start or reasoning.answer_start}On it.{reasoning.end}"
        assert turn.allows(thought + said + model.calls(GOOD[1]))
        assert turn.read(said + model.calls(GOOD[1])) == [Text("On it."), GOOD[1]]
        assert not turn.allows(said + model.calls(BAD[1]))
    if tools.start_token:
        assert turn.allows(f"On it.\n\n{model.calls(GOOD[1])}")
        assert not turn.allows(f"On it.\n\n{model.calls(BAD[1])}")


def test_the_model_thinks_as_it_would_without_a_grammar(model):
    reasoning, yes = model.reasoning, from_json_schema(closed(yes={"type": "boolean"}))
    thinking = f'Say {{"yes": 1}} <b>?{reasoning.end}' + "\n\n" * (not reasoning.channels)
    answer = f'{reasoning.answer_start}{{"yes": true}}{reasoning.answer_end}'
    for schemas, fields, text, part in (
        ({}, {"output_format": yes}, answer, Text('{"yes": true}')),
        ({"get-none": closed()}, {}, model.calls(GOOD[3]), GOOD[3]),
        ({"get-none": closed()}, {"output_format": yes, "required_tools": None}, answer, None),
    ):
        opened = model.chat(schemas, section=Section.REASONING, **fields)
        by_itself, never = (model.chat(schemas, thinks=one, **fields) for one in (True, False))
        assert opened.allows(thinking + text)
        assert not opened.allows(thinking + "No.")
        assert by_itself.allows(text)
        assert by_itself.allows(reasoning.start + thinking + text)
        assert never.allows(text)
        assert not never.allows(reasoning.start + thinking + text)
        if part:
            assert opened.read(thinking + text) == [Reasoning('Say {"yes": 1} <b>?'), part]


def custom(model, grammar):
    tools = {"run": closed(input=STRING)}
    return model.chat(tools, strict_tools=set(), custom_tools={"run": grammar})


def test_a_custom_tools_input_is_held_where_it_is_written_raw(model):
    def allows(turn, text):
        return turn.allows(model.calls(("run", {"input": text})))

    digits, patch = custom(model, from_regex(r"\d+/.*")), custom(model, from_lark(PATCH))
    assert allows(digits, "12/<a>")
    assert not allows(digits, "a12/")
    for text in ("*** Begin\n+<a>\n-\n*** End", "*** Begin\n+b\n*** End\n"):
        assert allows(patch, text)
        assert patch.read(model.calls(("run", {"input": text}))) == [("run", {"input": text})]
    is_raw = isinstance(model.format.arguments, TaggedArguments | MarkedStringArguments)
    assert allows(patch, "*** Begin\nb\n*** End") != is_raw
    # Its last lexeme would take an end tag for more of the input.
    code = from_lark('start: "//" body | body\nbody: (SOURCE ";"?)\nSOURCE: /[\\s\\S]+/')
    assert allows(custom(model, code), "a < b")


@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (closed(a=STRING | {"format": "hostname", "pattern": "(?i)^a"}), {"a": "a"}, {"a": "b"}),
        ({"patternProperties": {"^a": SMALL}}, {"ab": 3}, {"ab": 1}),
        ({"additionalProperties": SMALL, "minProperties": 2}, {"a": 3, "b": 3}, {"a": 3}),
    ],
)
def test_what_a_syntax_cannot_express_is_validated(name, schema, good, bad):
    model = model_of(name, True)
    turn = model.chat({"f": schema})
    assert turn.allows(model.calls(("f", good)))
    assert turn.read(model.calls(("f", good))) == [("f", good)]
    with pytest.raises(GenerationError, match="does not fit its strict schema"):
        turn.read(model.calls(("f", bad)))


def test_untyped_text_is_validated_only_where_the_parser_could_misread_it():
    qwen = model_of("qwen3_xml", True)
    assert qwen.chat({"get": SCHEMAS["get"]}).constraints.strict_is_enforced
    for value, text in (
        ({"anyOf": [STRING, SMALL]}, 1),
        ({"type": "array"}, ["\n</parameter>\n</function>"]),
    ):
        turn = qwen.chat({"f": closed(a=value)})
        assert turn.allows(qwen.calls(("f", {"a": text})))
        assert not turn.constraints.strict_is_enforced


@pytest.mark.parametrize("name", ["glm47", "gemma4", "pythonic"])
def test_many_arguments_come_in_their_order_and_none_comes_twice(name):
    model, keys = model_of(name, True), [f"k{index}" for index in range(70)]
    many = model.chat({"f": closed(["k9"], **dict.fromkeys(keys, SMALL))})
    assert many.allows(model.calls(("f", {"k1": 3, "k9": 3, "k69": 3})))
    assert not many.allows(model.calls(("f", {"k1": 3, "k69": 3})))
    few = model.chat({"f": closed([], k1=SMALL, k2=SMALL)})
    assert few.allows(both := model.calls(("f", {"k2": 3, "k1": 3})))
    assert not few.allows(both.replace("k2", "k1"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4", "lfm2"])
def test_what_libraries_write_is_enforced_in_each_syntax(name):
    model, walked = model_of(name, True), 0
    for title, case in LIBRARY_SCHEMAS.items():
        schema, valid = case.values()
        if title.endswith(": set") or not isinstance(valid, dict):
            continue
        turn = model.chat({"f": schema})
        call = model.calls(("f", valid))
        # In Python, a string of one of the rarer formats has to be in double quotes.
        assert turn.allows(call) or turn.allows(call.replace("'", '"')), title
        for ids in filter(None, map(turn.walk, range(2))):
            for part in turn.parse(ids) if turn.constraints.strict_is_enforced else ():
                jsonschema.validate(json.loads(part.arguments), schema)
                walked += 1
    assert walked > 20


def test_a_strict_schema_that_nothing_fits_is_refused_by_name():
    with pytest.raises(InvalidRequestError, match="tools: f: no arguments fit"):
        model_of("qwen3_xml", True).chat({"f": closed(a=False)})
