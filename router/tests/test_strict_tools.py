"""Under `auto` the model writes freely, but a call of a strict tool fits its schema."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.outputs.chat_events import Text, ToolCall, message_parts
from outrider_router.outputs.detokenizer import Detokenizer
from tiny_tokenizers import EOS

BASE = GenerateRequest([], pb.Sampling())
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("set_lamp", "lax")
]
CALLS = {  # how each family starts its calls, writes one, parts them and ends them
    "hermes": ("", '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>', "\n", ""),
    "mistral": ("[TOOL_CALLS][", '{"name": "%s", "arguments": %s}', ", ", "]"),
    "mistral with args": ("", "[TOOL_CALLS]%s[ARGS]%s", "", ""),
    "granite 3": ("<|tool_call|>[", '{"name": "%s", "arguments": %s}', ", ", "]"),
    "llama 3": ("", '{"name": "%s", "parameters": %s}', "; ", ""),
}
GOOD, BAD, LAX = ("set_lamp", '{"on": true}'), ("set_lamp", '{"on": 1}'), ("lax", '{"on": 1}')


class Family:
    """A template and a tokenizer, with the grammar of a chat under `auto`."""

    def __init__(self, folder, name, kind):
        source = tiny_tokenizers.TOOL_TEMPLATES[name]
        tiny_tokenizers.save(getattr(tiny_tokenizers, kind)(), folder, chat_template=source)
        self.name, self.tokenizer = name, ModelTokenizer(folder)
        self.template = ChatTemplate(self.tokenizer, folder, None)
        self.guided = LLTokenizer(self.tokenizer.to_json(), None, EOS)
        self._matchers = {}
        self.plain = tiny_tokenizers.byte_level()

    def render(self, **fields):
        return Chat(self.template, HELLO, TOOLS, strict_tools={"set_lamp"}, **fields).render(BASE)

    def calls(self, *calls):
        start, one, separator, end = CALLS[self.name]
        return start + separator.join(one % call for call in calls) + end

    def ids(self, text, spelled=False):
        """`spelled`: without the tokens that markers have."""
        if spelled:
            return self.plain.encode(text, add_special_tokens=False).ids
        return self.tokenizer.encode(text, add_special_tokens=False)

    def allows(self, text, spelled=False, **fields):
        if str(fields) not in self._matchers:
            grammar = self.render(**fields).request.sampling.grammar
            self._matchers[str(fields)] = LLMatcher(self.guided, grammar, log_level=0)
        matcher = self._matchers[str(fields)].deep_copy()
        assert not matcher.is_error(), matcher.get_error()
        return all(
            matcher.compute_logit_bias()[token] and matcher.consume_token(token)
            for token in [*self.ids(text, spelled), EOS]
        )

    def read(self, rendered, ids, stops=(), **options):
        """The content and the calls that a client would get."""
        output = Detokenizer(
            self.tokenizer.vocabulary,
            max_tokens=3000,
            eos_ids={EOS},
            stops=stops,
            keep_stop=False,
            visible_ids=rendered.request.visible_ids,
            parser=rendered.request.new_parser(),
            **options,
        )
        events = []
        for token in (output.add(each, 0) for each in ids):
            events += token.events
            if token.finish:
                break
        parts = message_parts(events)
        content = "".join(part.text for part in parts if isinstance(part, Text))
        return content, [(p.name, p.arguments) for p in parts if isinstance(p, ToolCall)]


@pytest.fixture(
    scope="module",
    params=[(name, kind) for name in CALLS for kind in ("with_markers", "byte_level")],
    ids=" ".join,
)
def family(request, tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"), *request.param)


@pytest.mark.parametrize(
    "text",
    ["", "No lamp.\n", "a < b, <tool and [TOOL", '{"name": "Ann"}', "<think>Hm</think>\nNo."],
)
def test_text_is_free(family, text):
    assert family.allows(text)


@pytest.mark.parametrize("before", ["", "\n", "<think>\nSo.\n</think>\n\n", "On it.\n"])
def test_a_call_must_fit_if_its_tool_is_strict(family, before):
    assert family.allows(before + family.calls(GOOD))
    assert family.allows(before + family.calls(LAX))
    is_text = family.name == "llama 3" and before == "On it.\n"
    assert family.allows(before + family.calls(BAD)) == is_text
    if family.allows(spelled := before + family.calls(BAD), spelled=True):
        assert family.read(family.render(), [*family.ids(spelled, spelled=True), EOS])[1] == []


def test_reasoning_that_the_prompt_opens_is_free(family):
    options = {"variables": {"think": True}}
    assert family.allows('Or {"name": "lax"}?</think>\n\n' + family.calls(GOOD), **options)
    assert family.allows("Hm.</think>No.", **options)
    for spelled in (False, True):
        assert not family.allows("Hm.</think>" + family.calls(BAD), spelled, **options)


def test_parallel_calls(family):
    assert family.allows(family.calls(LAX, GOOD)) == (family.name != "llama 3")
    assert not family.allows(family.calls(GOOD, BAD))
    assert not family.allows(family.calls(GOOD, GOOD), parallel_calls=False)


def test_llama_may_spell_a_call_its_other_ways(tmp_path):
    llama = Family(tmp_path, "llama 3", "byte_level")
    assert llama.allows('{"type": "function", "name": "set_lamp", "parameters": {"on": true}}')
    assert llama.allows('{\n  "name":"set_lamp",\n  "arguments":{"on": true}\n}')
    assert not llama.allows('{"parameters": {"on": 1}, "name": "set_lamp"}')
    assert not llama.allows('[{"name": "set_lamp", "parameters": {"on": 1}}]')


def test_any_way_on_from_the_start_of_a_call_fits(family):
    rendered = family.render(parallel_calls=False)
    start = family.ids(family.calls(GOOD).partition("set_lamp")[0] + "set_lamp")
    start += family.ids('"') if family.name != "mistral with args" else []
    for seed in range(4):
        matcher, draw, ids = (
            LLMatcher(family.guided, rendered.request.sampling.grammar),
            random.Random(seed),
            [*start],
        )
        assert matcher.consume_tokens(ids)
        while ids[-1] != EOS:
            (allowed,) = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()
            ids.append(int(draw.choice(allowed)))
            assert matcher.consume_token(ids[-1])
        content, ((name, arguments),) = family.read(rendered, ids)
        assert (content, name) == ("", "set_lamp")
        jsonschema.validate(json.loads(arguments), SCHEMA)


@pytest.mark.parametrize("stop", ["true", '"', "_", "\n"])
def test_a_stop_string_ends_text_but_not_a_call(family, stop):
    rendered = family.render()
    call = [*family.ids(family.calls(GOOD)), EOS]
    assert family.read(rendered, call, [stop]) == ("", [GOOD])
    assert family.read(rendered, call, [stop], min_tokens=3) == ("", [GOOD])
    assert family.read(rendered, family.ids(f"So{stop}x") + call, [stop]) == ("So", [])


def test_a_stop_string_counts_in_what_only_looked_like_a_call(family):
    ids = [*family.ids('{"name": "Ann"} <tool'), EOS]
    assert family.read(family.render(), ids, ["Ann"]) == ('{"name": "', [])
    assert family.read(family.render(), ids, ["too"]) == ('{"name": "Ann"} <', [])


def test_without_a_strict_tool_there_is_no_grammar(family):
    assert Chat(family.template, HELLO, TOOLS).render(BASE).request.sampling.grammar == ""
