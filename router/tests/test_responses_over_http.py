"""What /v1/responses puts in the prompt and makes of the output, when the tokens are forced."""

import json

import pytest

from responses_api import (
    PATH,
    both_ways,
    create,
    last_prompt,
    parse_stream,
    refusal,
    sdk,
    stream,
    text_of,
)
from tiny_tokenizers import hermes_call

EOS = "<|end|>"
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = {"type": "function", "name": "set_lamp", "parameters": SWITCH, "strict": False}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
HOME = {"type": "namespace", "name": "mcp__home", "description": "The house.", "tools": [LAMP]}
HELLO = {"role": "user", "content": "Hello"}


def outline(response):
    return [(item["type"], text_of(item).strip()) for item in response["output"]]


def test_reasoning_text_and_calls_are_items_in_their_order(tool_router):
    tokens = tool_router.force(f"<think>Dark.</think>Sure.{hermes_call('set_lamp', on=True)}{EOS}")
    response = both_ways(tool_router, input="Hello", tools=[LAMP], metadata={"a": "b"})
    assert outline(response) == [
        ("reasoning", "Dark."),
        ("message", "Sure."),
        ("function_call", '{"on": true}'),
    ]
    assert (response["status"], response["metadata"]) == ("completed", {"a": "b"})
    usage = response["usage"]
    assert usage["input_tokens"] == len(tool_router.shard.last_row.token_ids)
    assert usage["output_tokens"] == len(tokens)
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < 10
    assert create(tool_router, input="Hello", tools=[LAMP])["usage"]["input_tokens_details"][
        "cached_tokens"
    ]


def test_items_give_the_prompt_that_the_same_chat_does(tool_router):
    tool_router.force(f"Done.{EOS}")
    made = {"name": "set_lamp", "arguments": '{"on": true}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Sure."}]},
        *({"type": "function_call", "call_id": name, **made} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "lit"},
        {"type": "function_call_output", "call_id": "b", "output": [{"text": "lit too"}]},
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": [LAMP]}
    usage, prompt = create(tool_router, **body)["usage"], last_prompt(tool_router)
    calls = [{"id": name, "function": made} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        HELLO,
        {"role": "assistant", "content": "Sure.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "lit"},
        {"role": "tool", "tool_call_id": "b", "content": "lit too"},
    ]
    tools = [{"function": {"name": "set_lamp", "parameters": SWITCH}}]
    tool_router.ok("/v1/chat/completions", messages=messages, tools=tools)
    assert prompt == last_prompt(tool_router)
    counted = sdk(tool_router).responses.input_tokens.count(**body)
    assert counted.input_tokens == usage["input_tokens"]


def test_a_custom_tools_input_is_raw_text_both_ways(tool_router):
    text = '*** Begin\n  "é\\" 😀\n'
    tool_router.force(hermes_call("patch", input=text) + EOS)
    (item,) = both_ways(tool_router, input="Hello", tools=[PATCH])["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", text)
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "applied"}
    create(tool_router, input=[HELLO, item, result], tools=[PATCH])
    assert json.dumps({"input": text}, ensure_ascii=False) in last_prompt(tool_router)
    assert "applied" in last_prompt(tool_router)


@pytest.mark.parametrize("as_item", [False, True])
def test_a_call_in_a_namespace_comes_back_with_it(tool_router, as_item):
    tool_router.force(
        hermes_call("mcp__home__set_lamp", on=True) + hermes_call("set_lamp", on=False) + EOS
    )
    body = {"input": [HELLO], "tools": [LAMP, HOME]}
    if as_item:
        added = {"type": "additional_tools", "role": "developer", "tools": [HOME]}
        body = {"input": [added, HELLO], "tools": [LAMP]}
    output = both_ways(tool_router, **body)["output"]
    names = [(item.get("namespace"), item["name"]) for item in output]
    assert names == [("mcp__home", "set_lamp"), (None, "set_lamp")]
    assert "The house." in last_prompt(tool_router)


def test_a_cut_call_is_never_reported_as_done(tool_router):
    tokens = tool_router.force(f"Sure.{hermes_call('set_lamp', on=True)}")
    body = {"input": "Hello", "tools": [LAMP], "max_output_tokens": len(tokens) - 7}
    response = both_ways(tool_router, **body)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert outline(response) == [("message", "Sure.")]
    ended = [e["item"] for e in stream(tool_router, **body) if e["type"].endswith("item.done")]
    assert [item["type"] for item in ended] == ["message"]


def test_a_malformed_call_is_text_and_the_sdk_completes_its_stream(tool_router):
    written = '<tool_call>\n{"name": "set_lamp", "arguments": {"on": tru e}}\n</tool_call>'
    tool_router.force(written + EOS)
    assert outline(both_ways(tool_router, input="Hello", tools=[LAMP])) == [("message", written)]
    with sdk(tool_router).responses.stream(model="m", input="Hello", tools=[LAMP]) as events:
        ended = [event.item for event in events if event.type == "response.output_item.done"]
        assert events.get_final_response().output_text == written
    calls = [(item.status, item.arguments) for item in ended if item.type == "function_call"]
    assert calls == [("incomplete", "{")]


def test_cut_text_is_incomplete_and_a_bound_beyond_the_context_is_no_error(router):
    router.force(f" north south{EOS}")
    (item,) = both_ways(router, input="Hello", max_output_tokens=1)["output"]
    assert (item["status"], text_of(item)) == ("incomplete", " north")
    assert create(router, input="Hello", max_output_tokens=10**6)["status"] == "completed"


def test_an_empty_answer_is_an_empty_message(router):
    router.force(EOS)
    assert outline(both_ways(router, input="Hello")) == [("message", "")]


def test_a_failure_ends_the_stream_as_a_failed_response_that_is_stored(router):
    router.force(" north")
    steps = len(router.shard.steps)

    def fail_later(_):
        router.shard.logprob = float("nan") if len(router.shard.steps) > steps + 2 else -0.5

    router.shard.before_step = fail_later
    try:
        *_, error, failed = parse_stream(
            router.post(PATH, json={"input": "a", "stream": True}).text
        )
    finally:
        router.shard.before_step, router.shard.logprob = lambda _: None, -0.5
    response = failed["response"]
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    assert response["error"]["code"] == "server_error"
    assert "not finite" in response["error"]["message"]
    assert response["output"][0]["status"] == "incomplete"
    assert router.get(f"{PATH}/{response['id']}").json() == response


@pytest.mark.parametrize("text", ["2 < 3, a <b", " <t is\n\n<tool x", "one two"])
def test_text_that_was_held_back_keeps_its_logprobs(tool_router, text):
    tool_router.force(f"{text}{EOS}")
    body = {"input": "Hello", "tools": [LAMP], "stop": ["one twenty"], "top_logprobs": 1}
    (part,) = both_ways(tool_router, **body)["output"][0]["content"]
    assert bytes(b for one in part["logprobs"] for b in one["bytes"]).decode() == text


def test_logprobs_are_those_of_the_answers_tokens(tool_router):
    tool_router.force(f"<think>Hm.</think>é north{EOS}")
    body = {"input": "Hello", "include": ["message.output_text.logprobs"]}
    (part,) = both_ways(tool_router, **body)["output"][1]["content"]
    assert bytes(b for one in part["logprobs"] for b in one["bytes"]).decode() == "é north"
    assert {one["logprob"] for one in part["logprobs"]} == {-0.5}
    assert create(tool_router, input="Hello")["output"][1]["content"][0]["logprobs"] == []
    create(tool_router, input="Hello", top_logprobs=3)
    assert tool_router.shard.last_row.sampling.top_logprobs == 3


@pytest.mark.parametrize(
    ("choice", "offered", "is_forced"),
    [
        ("auto", ["set_lamp", "patch", "mcp__home__set_lamp"], False),
        ("none", [], False),
        ("required", ["set_lamp", "patch", "mcp__home__set_lamp"], True),
        ({"type": "function", "name": "set_lamp"}, ["set_lamp"], True),
        ({"type": "custom", "name": "patch"}, ["patch"], True),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [HOME]},
            ["mcp__home__set_lamp"],
            False,
        ),
    ],
)
def test_tool_choice_limits_and_forces_tools(tool_router, choice, offered, is_forced):
    tool_router.force(EOS)
    response = create(tool_router, input="Hello", tools=[LAMP, PATCH, HOME], tool_choice=choice)
    prompt, everything = last_prompt(tool_router), ["set_lamp", "patch", "mcp__home__set_lamp"]
    assert [name for name in everything if f'"name": "{name}"' in prompt] == offered
    assert bool(tool_router.shard.last_row.sampling.grammar) == is_forced
    assert response["tool_choice"] == choice


def with_on(schema):
    return SWITCH | {"properties": {"on": schema}}


@pytest.mark.parametrize(
    ("parameters", "strict", "is_enforced"),
    [
        (SWITCH, None, True),
        (SWITCH, False, False),
        (SWITCH | {"required": []}, True, True),
        (SWITCH | {"required": []}, None, False),
        ({"type": "object", "properties": {}}, None, False),
        (with_on({"type": "array", "uniqueItems": True}), None, False),
        (with_on({"$ref": "#/nowhere"}), None, False),
        (with_on({"type": "nonsense"}), None, False),
        (with_on({"type": "integer", "minimum": 2, "maximum": 1}), None, False),
    ],
)
def test_a_tool_is_strict_by_default_if_it_can_be(tool_router, parameters, strict, is_enforced):
    tool_router.force(EOS)
    create(tool_router, input="Hello", tools=[LAMP | {"parameters": parameters, "strict": strict}])
    assert bool(tool_router.shard.last_row.sampling.grammar) == is_enforced


def test_text_format_is_the_grammar_of_chats_response_format(router):
    router.force(EOS)
    form = {"name": "switch", "schema": SWITCH}
    create(router, input="Hello", text={"format": {"type": "json_schema", **form}})
    grammar = router.shard.last_row.sampling.grammar
    chat_form = {"type": "json_schema", "json_schema": form}
    router.ok("/v1/chat/completions", messages=[HELLO], response_format=chat_form)
    assert "boolean" in grammar
    assert grammar == router.shard.last_row.sampling.grammar


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(router):
    router.force(EOS)
    roles = ["user", "assistant"] * 10 + ["user"]
    items = [{"role": role, "content": f"#{i}#" + "x" * 300} for i, role in enumerate(roles)]
    assert "tokens" in refusal(router, input=items)["message"]
    usage = create(router, instructions="Be brief.", input=items, truncation="auto")["usage"]
    prompt = last_prompt(router)
    assert [i for i in range(21) if f"#{i}#" in prompt] == list(range(10, 21))
    assert "Be brief." in prompt
    assert usage["input_tokens"] <= 4096 - 512


def test_truncation_of_one_long_tool_loop_keeps_its_question(tool_router):
    tool_router.force(EOS)
    items = [HELLO]
    for i in range(12):
        made = {"name": "f", "arguments": json.dumps({"step": f"<{i}>"})}
        items.append({"type": "function_call", "call_id": f"c{i}", **made})
        output = f"#{i}#" + "x" * 600
        items.append({"type": "function_call_output", "call_id": f"c{i}", "output": output})
    create(tool_router, input=items, truncation="auto")
    prompt = last_prompt(tool_router)
    kept = [i for i in range(12) if f"#{i}#" in prompt]
    assert "Hello" in prompt
    assert 0 < kept[0] < 11
    assert kept == [i for i in range(12) if f"<{i}>" in prompt] == list(range(kept[0], 12))
