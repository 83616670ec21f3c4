"""Conversations as agents send them, on the published chat templates that trl ships."""

import json
import random
import re
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest

import tiny_tokenizers
from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.content import Placeholders
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.media import markers
from outrider_router.inputs.tokenizer import ModelTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
PUBLISHED = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))
STRICTEST = ["gemma3", "gptoss", "llama3_1", "mistral_medium_3_5", "qwen2_5", "qwen3_5_think"]
WORD = re.compile(r"word\d+z")


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": f"About {name}", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool(name, of={"type": "string", "description": "What"}) for name in ("weigh", "count")]


def said(role, content="", **more):
    return {"role": role, "content": content} | more


def call(number, arguments="{}", name="weigh"):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number, content):
    return said("tool", content, tool_call_id=f"call{number:05}")


class Templates:
    def __init__(self, folder):
        tiny_tokenizers.save(tiny_tokenizers.with_markers(), folder, chat_template="")
        self.folder, self.tokenizer = folder, ModelTokenizer(folder)
        self.base = ChatTemplate(self.tokenizer, folder, None)
        self.source = cache(lambda name: (FOLDER / f"{name}.jinja").read_text())
        self.get = cache(lambda name: self.base.with_source(self.source(name)))

    def prompt(self, name, messages, tools=(), **fields):
        template = self.get(name) if isinstance(name, str) else name
        chat = Chat(template, messages, list(tools), **fields)
        return chat.render(GenerateRequest([], pb.Sampling())).prompt.text

    def reference(self, name, messages, tools=(), **variables):
        """transformers' prompt, or an empty one if the template raises."""
        messages = json.loads(json.dumps(messages))
        with suppress(Exception):
            for one in (c for message in messages for c in message.get("tool_calls", ())):
                one["function"]["arguments"] = json.loads(one["function"]["arguments"])
            return self.tokenizer.pretrained.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self.source(name),
                tokenize=False,
                add_generation_prompt=True,
                **variables,
            )
        return ""


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    return Templates(tmp_path_factory.mktemp("model"))


def conversation(draw, *, careless):
    """A careless client also sends what is changed even where the template would not object."""
    numbers, messages = count(), []

    def word(chance=1.0):
        return f"word{next(numbers)}z" if draw.random() < chance else ""

    roles = ["system", "user", "user", "assistant", *["calls"] * draw.choice([0, 3])]
    roles += ["developer", "User", "human", "tool"] * careless
    for role in [*draw.choice([[], ["user"], ["system", "user"]]), *draw.choices(roles, k=5)]:
        if role != "calls":
            messages.append(said(role, word(0.9)))
            continue
        calls = []
        for name in draw.sample(["weigh", "count"], draw.choice([1, 2])):
            odd = ["", f'{{"of": "{word()}', f'["{word()}"]'] * careless
            arguments = draw.choice([f'{{"of": "{word()}"}}'] * 3 + ["{}", *odd])
            calls.append((next(numbers), arguments, name))
        reasoning = {"reasoning_content": "Hm."} if careless and draw.random() < 0.5 else {}
        messages.append(said("assistant", word(0.5), tool_calls=[call(*c) for c in calls]))
        messages[-1] |= reasoning
        after = [result(number, word(0.9)) for number, *_ in calls]
        if careless:
            after += [said(draw.choice(["system", "user"]), word())] * (draw.random() < 0.2)
            draw.shuffle(after)
            after = after[draw.random() < 0.2 :]
        messages += after
    return messages[: draw.randint(1, len(messages) + 4)]


def check_conversations(templates, name, seeds):
    """Returns how many were compared with transformers."""
    compared = 0
    for seed in seeds:
        draw, careless = random.Random(f"{name} {seed}"), seed % 2
        messages = conversation(draw, careless=careless)
        takes_tools = templates.get(name).formats.tools and "About weigh" in templates.reference(
            name, [said("user", "A")], TOOLS
        )
        tools = TOOLS if (careless or takes_tools) and draw.random() < 0.7 else []
        before = json.dumps(messages)
        text = templates.prompt(name, messages, tools)
        assert json.dumps(messages) == before
        words = set(WORD.findall(before))
        assert words <= set(WORD.findall(text)), before
        assert not tools or "About count" in text, before
        expected = "" if careless else templates.reference(name, messages, tools)
        calls = [c["function"] for m in messages for c in m.get("tool_calls", ())]
        has_all = words <= set(WORD.findall(expected)) and all(
            expected.count(c["name"]) > bool(tools) and c["arguments"] != "{}" for c in calls
        )
        has_all &= bool(expected) and (not tools or "About count" in expected)
        if has_all and all(m["content"] or "tool_calls" in m for m in messages):
            assert text == expected, before
            compared += 1
    return compared


@pytest.mark.parametrize("name", STRICTEST)
def test_every_text_reaches_the_prompt_and_what_fits_is_not_changed(templates, name):
    assert check_conversations(templates, name, range(40))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_template_takes_every_conversation(templates, name):
    check_conversations(templates, name, range(100, 140))


ASKED = [said("system", "word0z"), said("user", "word1z")]


def test_a_role_with_no_place_is_refused_by_name(templates):
    for name in ("qwen2_5", "qwen3_5_think", "gptoss"):
        with pytest.raises(InvalidRequestError, match=r"messages\.2\.role: .* 'critic'"):
            templates.prompt(name, [*ASKED, said("critic", "No")])
    assert "critic" in templates.prompt("llama3_1", [*ASKED, said("critic", "No")])


def test_other_names_of_a_role_are_read_as_that_role(templates):
    given = [said("developer", "A"), said("User", "B"), said("ai", "C"), said("human", "D")]
    usual = [said("system", "A"), said("user", "B"), said("assistant", "C"), said("user", "D")]
    assert templates.prompt("qwen2_5", given) == templates.reference("qwen2_5", usual)


@pytest.mark.parametrize("name", STRICTEST)
@pytest.mark.parametrize("role", ["system", "developer"])
def test_each_step_of_an_agent_with_late_instructions_extends_the_last(templates, name, role):
    messages, last = [*ASKED, said(role, "word2z")], ""
    for step in range(3):
        calls = [call(2 * step + i, '{"of": "cat"}') for i in (0, 1)]
        messages.append(said("assistant", tool_calls=calls, reasoning_content=f"Step {step}"))
        messages += [result(2 * step, "1"), result(2 * step + 1, "2"), said(role, f"Mind {step}")]
        text = templates.prompt(name, messages, add_generation_prompt=False)
        assert text.startswith(last)
        assert text.index(f"Mind {step}") > len(last)
        last = text


@pytest.mark.parametrize("name", ["deepseekv3_v5", "mistral_v2"])
def test_a_dialect_can_keep_a_template_from_moving_late_instructions(templates, name):
    messages = [*ASKED, said("system", "word2z")]
    assert templates.prompt(name, messages) == templates.reference(name, messages)
    assert WORD.findall(templates.prompt(name, messages)) == ["word0z", "word2z", "word1z"]
    kept = templates.prompt(name, messages, system_in_place=True)
    assert WORD.findall(kept) == ["word0z", "word1z", "word2z"]


def test_results_out_of_order_stay_with_their_calls(templates):
    calls = said("assistant", tool_calls=[call(1), call(2, name="count")])
    results = [result(1, "12 kg"), result(2, "3 cats")]
    for name in ("qwen2_5", "gptoss", "llama3_1"):
        text = templates.prompt(name, [*ASKED, calls, *reversed(results)], TOOLS)
        assert text == templates.prompt(name, [*ASKED, calls, *results], TOOLS)
    text = templates.prompt("gptoss", [*ASKED, calls, *reversed(results)], TOOLS)
    assert 'functions.count to=assistant<|channel|>commentary<|message|>"3 cats"' in text


def test_a_result_gets_its_functions_name_if_the_template_needs_it(templates):
    source = "{% for m in messages %}{{ m.content }}{{ m.tool_calls | default('') }}" + (
        "{{ ' from ' + m.name if m.role == 'tool' }}{% endfor %}"
    )
    calls = said("assistant", tool_calls=[call(1) | {"id": ""}, call(2, name="count") | {"id": ""}])
    messages = [*ASKED, calls, said("tool", "12 kg"), said("tool", "3")]
    text = templates.prompt(templates.base.with_source(source), messages)
    assert text.endswith("12 kg from weigh3 from count")


@pytest.mark.parametrize(
    ("name", "placeholder", "moved"),
    [("qwen3_5_think", "<|image_pad|>", False), ("gemma3", "<start_of_image>", True)],
)
def test_an_image_in_a_result_reaches_the_prompt(templates, name, placeholder, moved):
    images = {"image": Placeholders(placeholder, placeholder)}
    model = ChatTemplate(templates.tokenizer, templates.folder, None, images)
    shot = result(1, f"word2z{markers.mark_url('data:shot')}word3z")
    messages = [*ASKED, said("assistant", tool_calls=[call(1)]), shot]
    text = templates.prompt(model.with_source(templates.source(name)), messages)
    (before, _), items = markers.split(text)
    assert ([markers.source_of(one).url for one in items], len(WORD.findall(text))) == (
        ["data:shot"],
        4,
    )
    assert ("word2z[image]word3z" in before) == moved


ODD_SCHEMAS = [
    True,
    {},
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "array", "items": {"type": ["string", "null"]}},
    {"type": "object", "properties": {"deep": False}},
    {"type": "string", "description": None},
    {"type": "string", "enum": ["a", None], "default": 3},
    {"oneOf": [{"type": "integer"}, True], "default": 3},
    {"$ref": "#/$defs/Cat"},
]


def check_odd_schemas(templates, name):
    history = [said("assistant", tool_calls=[call(1, '{"a": null, "b": [{"c": 1.5}]}')])]
    for schema in ODD_SCHEMAS:
        tools = [tool("weigh", odd_one=schema), TOOLS[1]]
        text = templates.prompt(name, [*ASKED, *history, result(1, "")], tools)
        assert "odd_one" in text, schema


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder"])
def test_no_tool_schema_makes_a_template_fail(templates, name):
    check_odd_schemas(templates, name)


def test_a_schema_that_was_simplified_is_in_the_description(templates):
    odd = tool("weigh", of={"type": "string", "description": "What", "enum": ["a"], "default": 3})
    assert not templates.reference("gptoss", ASKED, [odd])
    text = templates.prompt("gptoss", ASKED, [odd, TOOLS[1]])
    assert '// What JSON Schema: {"enum": ["a"], "default": 3}\nof?: string' in text


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3_5_think", "<think>\nHm.\n</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm."),
        ("gemma4", "<|channel>thought\nHm."),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]"),
        ("deepseekv3", "<think>Hm.</think>"),
    ],
)
def test_the_current_turns_reasoning_is_written_as_the_template_wants(templates, name, written):
    thought = said("assistant", "word2z", tool_calls=[call(1)], reasoning_content="Hm.")
    text = templates.prompt(name, [*ASKED, thought, result(1, "12 kg")], TOOLS)
    assert written in text
    assert "word2z" in text


@pytest.mark.parametrize(("name", "end"), [("deepseekv3", "｜>So"), ("olmo3_think", "</think>So")])  # noqa: RUF001
def test_a_message_with_reasoning_can_be_continued(templates, name, end):
    messages = [*ASKED, said("assistant", "So", reasoning_content="Hm.")]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert templates.prompt(name, messages, **fields).endswith(end)


def test_reasoning_is_a_part_for_a_template_that_reads_only_that(templates):
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '(' + p.thinking + ')' }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    messages = [
        said("user", "A"),
        said("assistant", "B", reasoning_content="Hm"),
        said("user", "C"),
    ]
    assert templates.prompt(templates.base.with_source(source), messages) == "A(Hm)BC"


@pytest.mark.parametrize(
    ("name", "fields", "variables"),
    [
        ("gptoss", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("gptoss", {"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ("qwen3_8", {"reasoning_effort": "high"}, {"reasoning_effort": "xhigh"}),
        ("qwen3_8", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("qwen3_8", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("glm5_2", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", {"enable_thinking": True}, {"reasoning_effort": "high"}),
        ("muse_glimmer", {"reasoning_effort": "low"}, {"reasoning_strength": "low"}),
        ("nemotron_3_super", {"reasoning_effort": "low"}, {"low_effort": True}),
        ("deepseekv3_v5", {"enable_thinking": True}, {"thinking": True}),
        ("deepseekv3_v5", {"variables": {"enable_thinking": True}}, {"thinking": True}),
        ("inkling", {"enable_thinking": False}, {"reasoning_effort": "none"}),
    ],
)
def test_reasoning_settings_become_what_the_template_reads(templates, name, fields, variables):
    expected = templates.reference(name, ASKED, **variables)
    assert expected != templates.reference(name, ASKED) or "xhigh" in variables.values()
    assert templates.prompt(name, ASKED, **fields) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_template_takes_every_effort_and_schema(templates, name):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        text = templates.prompt(name, ASKED, reasoning_effort=effort)
        assert effort != "none" or not text.rstrip().endswith("<think>")
    check_odd_schemas(templates, name)
