"""Chat's prompts and answers, when the model's tokens are forced."""

import openai
import pytest

from tiny_tokenizers import EOS

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LAMP = {
    "type": "function",
    "function": {
        "name": "set_lamp",
        "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}},
    },
}
CALL = '<tool_call>\n{"name": "set_lamp", "arguments": {"on": true}}\n</tool_call>'


def templated(router, **body):
    return router.ok("/chat_tokenize", **body)["templated_text"]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool", "function"])
def test_content_parts_give_the_same_prompt_as_a_string_in_every_role(tool_router, role):
    def prompt(content):
        return templated(tool_router, messages=[{"role": role, "content": content}, *HELLO])

    parts = [{"type": "text", "text": "List two "}, {"type": "text", "text": "fish."}]
    known_as = {"developer": "system", "function": "tool"}.get(role, role)
    assert prompt(parts) == prompt("List two fish.")
    assert prompt(parts).startswith(f"[{known_as}] List two fish.")


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": []}])
@pytest.mark.parametrize("server", ["router", "tool_router"])
def test_a_history_of_calls_reaches_the_prompt_with_no_literal_none(request, server, content):
    router = request.getfixturevalue(server)
    call = {"id": "1", "type": "function", "function": {"name": "weigh", "arguments": '{"a": 1}'}}
    asked = {"role": "assistant", "tool_calls": [call], "refusal": None, **content}
    messages = [*HELLO, asked, {"role": "tool", "tool_call_id": "1", "content": "12 kg"}]
    router.force(" north")
    router.ok(CHAT, messages=messages, max_tokens=1)
    prompt = router.tokenizer.decode(list(router.shard.last_row.token_ids))
    assert "12 kg" in prompt
    assert '{"a": 1}' in prompt
    assert "None" not in prompt


def test_a_final_assistant_message_is_continued_unless_told_otherwise(router):
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    assert templated(router, messages=messages).endswith("[assistant] Well,")
    assert templated(router, messages=messages, tools=[LAMP]).endswith("<|end|>[assistant] Well,")
    for flag in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        assert templated(router, messages=messages, **flag).endswith("Well, <|end|>[assistant]")
    assert templated(router, messages=HELLO, add_generation_prompt=False).endswith("Hello<|end|>")
    assert templated(router, messages=HELLO, continue_final_message=True).endswith("Hello")


def test_streamed_calls_have_openais_shape(tool_router):
    tool_router.force(f"Sure.\n{CALL}\n{CALL}").append(EOS)
    *chunks, _ = tool_router.events(CHAT, messages=HELLO, tools=[LAMP], stream=True)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [c["choices"][0]["finish_reason"] for c in chunks][-2:] == [None, "tool_calls"]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    ids = set()
    for index in (0, 1):
        first, *rest = (piece for piece in pieces if piece["index"] == index)
        assert (first["type"], first["function"]["name"]) == ("function", "set_lamp")
        assert len(rest) > 1
        assert all(set(p) == {"index", "function"} and "name" not in p["function"] for p in rest)
        assert "".join(p["function"]["arguments"] for p in (first, *rest)) == '{"on": true}'
        ids.add(first["id"])
    assert len(ids) == 2


def test_reasoning_and_calls_are_the_same_streamed_and_not(tool_router):
    tool_router.force(f"<think>\nDark here.\n</think>\n\n{CALL}").append(EOS)
    client = openai.OpenAI(base_url=str(tool_router.base_url.join("/v1")), api_key="-")
    tool = {"type": "function", "function": LAMP["function"] | {"strict": True}}
    request = {"model": "tgi", "messages": HELLO, "tools": [tool], "n": 2}
    with client, client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
        whole = client.chat.completions.create(**request)
    assert whole.choices[0].message.content is None
    assert len(whole.choices) == len(streamed.choices) == 2
    for choice in (*whole.choices, *streamed.choices):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("set_lamp", '{"on": true}')
        assert (choice.message.reasoning_content, choice.finish_reason) == (
            "Dark here.",
            "tool_calls",
        )


@pytest.mark.parametrize("tools", [{}, {"tools": [LAMP], "tool_choice": "none"}])
def test_without_tools_a_call_is_only_text(tool_router, tools):
    tool_router.force(CALL).append(EOS)
    (choice,) = tool_router.ok(CHAT, messages=HELLO, **tools)["choices"]
    assert choice["message"] == {"role": "assistant", "content": CALL}
    assert "set_lamp" not in tool_router.tokenizer.decode(
        list(tool_router.shard.last_row.token_ids)
    )


def test_a_call_cut_short_ends_with_length(tool_router):
    count = len(tool_router.force(CALL)) - 6
    (choice,) = tool_router.ok(CHAT, messages=HELLO, tools=[LAMP], max_tokens=count)["choices"]
    assert choice["finish_reason"] == "length"


def test_a_model_with_no_format_that_picks_no_tool_starts_again_without_tools(router):
    script = router.force('{"name": "no_tool"')
    script.append(EOS)
    steps = len(router.shard.steps)
    (choice,) = router.ok(CHAT, messages=HELLO, tools=[LAMP], tool_prompt="Pick one.")["choices"]
    asked, again = (row for step in router.shard.steps[steps:] for row in step.new_rows)
    prompts = [router.tokenizer.decode(list(row.token_ids)) for row in (asked, again)]
    assert prompts[0].startswith("[user] Hello\n---\n[{")
    assert prompts[0].endswith("\nPick one.[assistant]")
    assert "no_tool" in asked.sampling.grammar
    assert (prompts[1], again.sampling.grammar) == ("[user] Hello[assistant]", "")
    assert choice["finish_reason"] == "stop"


def test_a_stop_string_does_not_cut_a_call(tool_router):
    tool_router.force(CALL).append(EOS)
    body = {"messages": HELLO, "tools": [LAMP], "stop": "true"}
    (forced,) = tool_router.ok(CHAT, **body, tool_choice="required")["choices"]
    assert forced["message"]["tool_calls"][0]["function"]["arguments"] == '{"on": true}'
    (free,) = tool_router.ok(CHAT, **body)["choices"]
    assert free["message"]["tool_calls"][0]["function"]["arguments"] == '{"on": true}'


def test_allowed_tools_narrow_the_offer_and_a_bare_tool_is_filled_in(tool_router):
    wait = {"type": "function", "function": {"name": "wait"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [wait]}}
    text = templated(tool_router, messages=HELLO, tools=[LAMP, wait], tool_choice=choice)
    assert "set_lamp" not in text
    assert '"name": "wait", "description": "", "parameters": {"type": "object"' in text
