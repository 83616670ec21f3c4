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
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.generate_request import GenerateRequest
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
        takes_tools = templates.get(name).tool_format and "About weigh" in templates.reference(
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
    check_conversations(templates, name, range(100, 160))
