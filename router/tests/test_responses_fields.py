"""No field of the Responses API is accepted and ignored, unless a table here says so."""

import json
import typing
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from openai.types.responses import input_token_count_params, response_create_params
from openai.types.responses.response_includable import ResponseIncludable
from pydantic import AliasChoices, BaseModel
from typing_extensions import is_typeddict

from fake_shard import ScriptedShard
from outrider_router.api.openai_responses.request.body import Includable, ResponsesBody
from outrider_router.api.openai_responses.request.input_items import InputItem
from pictures import data_url, picture
from responses_api import PATH, create, last_prompt, refusal
from tiny_tokenizers import TEMPLATE

EOS = "<|end|>"
HELLO = {"role": "user", "content": "Hello"}
NO_EFFECT = {
    # Hints about billing, routing, caching and the size of chunks.
    *("access_programs", "service_tier", "storage_routing", "stream_options"),
    *("prompt_cache_retention", "comparison_response_id", "prompt_cache_breakpoint"),
    *("prompt_cache_options.mode", "prompt_cache_options.ttl"),
    *("reasoning.summary", "reasoning.generate_summary"),  # the reasoning itself is returned
    *("async", "output_schema", "created_by"),  # about how the client runs a tool
    *("content.annotations", "content.logprobs"),  # reports on an earlier answer
}


def members(kind):
    """The TypedDicts or bodies in a type, through its unions and lists."""
    if is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return [kind]
    return [one for inner in typing.get_args(kind) for one in members(inner)]


def fields_of(body):
    fields = {}
    for name, field in body.model_fields.items():
        alias = field.validation_alias or name
        names = alias.choices if isinstance(alias, AliasChoices) else [alias]
        fields |= dict.fromkeys(names, field.annotation)
    return fields


def types_of(fields):
    kind = fields.get("type")
    inner = (kind, *typing.get_args(kind))
    literals = [one for one in inner if typing.get_origin(one) is typing.Literal]
    return {value for one in literals for value in typing.get_args(one)}


def unaccounted(theirs, ours, path="", ignored=NO_EFFECT):
    """A member whose `type` none of ours has is refused by that."""
    for member in members(theirs):
        hints = typing.get_type_hints(member)
        if not members(ours):
            yield f"{path} as a whole"
        for body in members(ours):
            fields = fields_of(body)
            if types_of(hints) and types_of(fields) and not types_of(hints) & types_of(fields):
                continue
            for name, inner in hints.items():
                below = f"{path}.{name}"
                is_listed = any(below.endswith(f".{one}") for one in ignored)
                if name in fields and name != "tool_choice":  # which is matched by hand
                    yield from unaccounted(inner, fields[name], below, ignored)
                elif name not in fields and name not in body.unsupported and not is_listed:
                    yield below


@pytest.mark.parametrize(
    "params",
    [response_create_params.ResponseCreateParams, input_token_count_params.InputTokenCountParams],
    ids=["create", "input_tokens"],
)
def test_each_field_of_the_sdk_is_read_refused_or_listed(params):
    assert sorted(set(unaccounted(params, ResponsesBody))) == []
    assert ".input.content.annotations" in unaccounted(params, ResponsesBody, ignored=())


def test_each_includable_is_known():
    assert set(typing.get_args(ResponseIncludable)) == set(typing.get_args(Includable))


def sdk_types(field):
    kind = typing.get_type_hints(response_create_params.ResponseCreateParamsBase)[field]
    return {name for one in members(kind) for name in types_of(typing.get_type_hints(one))}


def test_each_other_type_of_tool_item_and_choice_is_refused_by_name(router):
    items = {name for body in members(InputItem) for name in types_of(fields_of(body))}
    supported = {"function", "custom", "namespace", "allowed_tools", *items}
    for field in ("tools", "input", "tool_choice"):
        others = sdk_types(field) - supported
        assert len(others) > 5
        for name in others:
            value = {"type": name} if field == "tool_choice" else [{"type": name}]
            error = refusal(router, **{"input": "Hello", field: value})
            assert error["param"].startswith(field)
            assert f"{name} is not supported" in error["message"]


@pytest.mark.parametrize("route", ["compact", "resp_1/cancel"])
def test_other_routes_are_refused_by_name(router, route):
    response = router.post(f"{PATH}/{route}", json={})
    assert response.status_code == 400
    assert f"{route.split('/')[-1]} is not supported" in response.text


def user(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        *(({name: "x"}, f"{name}: is not supported") for name in ResponsesBody.unsupported),
        ({"input": []}, "no message"),
        ({"input": [5]}, "input.0: must be a JSON object"),
        ({"input": [{"type": ["a"]}]}, "input.0.type"),
        ({"input": [{"role": "human", "content": "a"}]}, "input.0.role"),
        ({"input": [{"type": "function_call_output", "call_id": "c9", "output": ""}]}, "c9"),
        (
            {"input": [HELLO, {"type": "reasoning", "encrypted_content": "gAAA"}]},
            "another provider",
        ),
        (user({"type": "input_file", "file_url": "a"}), "input.0.content.0.type: input_file"),
        (user({"type": "input_image", "file_id": "a"}), "input.0.content.0.file_id"),
        (user({"type": "input_image", "image_url": "data:,"}), "takes no images"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools.0.function"),
        ({"tools": [{"name": "f", "defer_loading": True}]}, "tools.0.defer_loading"),
        ({"tools": [{"name": "f"}, {"type": "custom", "name": "f"}]}, "same name"),
        ({"tools": [{"name": "f", "strict": True, "parameters": {"$ref": "#/a"}}]}, "tools: f"),
        ({"tool_choice": "required"}, "there are no tools"),
        (
            {"tool_choice": {"type": "function", "name": "g"}, "tools": [{"name": "f"}]},
            "function g",
        ),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"top_logprobs": 1000}, "top_logprobs"),
    ],
)
def test_a_refusal_names_its_cause(router, fields, words):
    assert words in refusal(router, **{"input": "Hello"} | fields)["message"]


@pytest.fixture(scope="module")
def seeing(start_vision_router, tmp_path_factory):
    """It has vision, an adapter and sampling defaults, and writes reasoning and its settings."""
    template = "{{ reasoning_effort }} {{ verbosity }} {{ preserve_thinking }}" + TEMPLATE.replace(
        "{{ message.content }}", "{{ message.reasoning_content }}{{ message.content }}"
    )
    defaults = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 40}
    config = tmp_path_factory.mktemp("template") / "config.json"
    config.write_text(json.dumps({"chat_template": template}))
    flags = ("--tokenizer-config-path", config)
    plain_info = ScriptedShard.Info

    def with_adapter(*arguments):
        info = plain_info(*arguments)
        info.adapter_slots = 1
        info.adapters.add(name="tuned", digest="d1")
        return info

    with ExitStack() as stack:
        with patch.multiple(ScriptedShard, Info=with_adapter, SetAdapters=lambda _, ask, __: ask):
            router = stack.enter_context(start_vision_router(*flags, generation_config=defaults))
        yield router


def test_model_names_an_adapter(seeing):
    seeing.force(EOS)
    assert create(seeing, input="Hello", model="tuned")["model"] == "tuned"
    assert seeing.shard.last_row.adapter == "d1"
    assert "'other'" in refusal(seeing, 404, input="Hello", model="other")["message"]


def test_sampling_fields_and_the_models_defaults_reach_the_shard(seeing):
    seeing.force(" north")
    response = create(seeing, input="Hello", top_p=0.25, presence_penalty=1.0)
    sampling = seeing.shard.last_row.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.5, 7, 0.25)
    assert sampling.presence_penalty == 1
    assert (response["temperature"], response["usage"]["output_tokens"]) == (0.5, 40)
    create(seeing, input="Hello", reasoning={"effort": "low"}, text={"verbosity": "high"})
    assert "low high" in last_prompt(seeing)


def test_images_in_messages_and_outputs_are_seen_counted_and_kept(seeing):
    seeing.force(EOS)
    image = {"type": "input_image", "image_url": data_url(picture(32, 16))}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Look"}, image]},
        {"type": "function_call", "call_id": "1", "name": "view", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [image]},
    ]
    first = create(seeing, input=items)
    counted = seeing.ok(f"{PATH}/input_tokens", input=items)
    assert counted["input_tokens"] == first["usage"]["input_tokens"]
    create(seeing, input=f"![]({image['image_url']}) is text", previous_response_id=first["id"])
    assert last_prompt(seeing).count("<image>") == 16


def test_reasoning_comes_back_from_any_one_of_its_fields(seeing):
    seeing.force(f"<think>Dark é.</think>Lit.{EOS}")
    stored = create(seeing, input="Hello")["output"][0]
    unstored, answer = create(seeing, input="Hello", store=False)["output"]
    for fields in (
        {"encrypted_content": unstored["encrypted_content"]},
        {"content": unstored["content"]},
        {"summary": [{"type": "summary_text", "text": "Dark é."}]},
        {"id": stored["id"]},
    ):
        items = [HELLO, {"type": "reasoning", "summary": []} | fields, answer, HELLO]
        create(seeing, input=items)
        assert "[assistant] Dark é.Lit." in last_prompt(seeing)
    create(seeing, input=items, reasoning={"context": "current_turn"})
    assert "[assistant] Lit." in last_prompt(seeing)
    create(seeing, input=items, reasoning={"context": "all_turns"})
    assert "True" in last_prompt(seeing)


def test_only_generation_is_counted_and_each_route_is_documented(router):
    router.force(EOS)
    before = router.metrics()["tgi_request_success"]
    response = create(router, input="Hello")
    router.ok(f"{PATH}/input_tokens", input="Hello")
    router.get(f"{PATH}/{response['id']}")
    assert router.metrics()["tgi_request_success"] == before + 1
    paths = router.get("/api-doc/openapi.json").json()["paths"]
    assert sum(len(methods) for path, methods in paths.items() if path.startswith(PATH)) == 5
