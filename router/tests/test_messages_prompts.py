"""What the model reads of a request to /v1/messages."""

import base64
import json
from unittest.mock import MagicMock

import pytest

from anthropic_messages import BASE, COUNT, HELLO, assistant, create, prompt_of, text, user
from outrider_router.api.anthropic.body import MessagesBody
from outrider_router.api.anthropic.models import adapter_for
from outrider_router.api.anthropic.signatures import signature_for
from outrider_router.engine.lora_registry import AdapterNames
from outrider_router.errors import NotFoundError
from pictures import file_of, picture

READ, GREP = ({"name": name, "input_schema": {"type": "object"}} for name in ("Read", "Grep"))


def use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "Read", "input": arguments}


def result(call_id, content, **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | more


def thought(words, signature="theirs"):
    return {"type": "thinking", "thinking": words, "signature": signature}


def system(content, **more):
    return {"role": "system", "content": content} | more


def chat_of(*messages, **fields):
    body = MessagesBody.model_validate(BASE | {"messages": list(messages or [HELLO])} | fields)
    return body.to_chat(MagicMock())


def prompt_tokens(message):
    usage = message["usage"]
    names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage[name] for name in names)


def test_a_tool_loop_has_the_prompt_that_it_has_in_openais_chat(tool_router):
    history = [
        HELLO,
        assistant(text("Wait."), use("a", path="007")),
        assistant(use("b", path=None)),
        user(result("b", [text("no"), text("file")], is_error=True), result("a", "x"), text("Go")),
        user(text("on")),
    ]
    ours = prompt_of(tool_router, system=[text("A"), text("B")], messages=history, tools=[READ])
    calls = [
        {"id": call_id, "function": {"name": "Read", "arguments": json.dumps({"path": path})}}
        for call_id, path in (("a", "007"), ("b", None))
    ]
    messages = [
        system("A\n\nB"),
        HELLO,
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "x"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no\n\nfile"},
        {"role": "user", "content": "Go\n\non"},
    ]
    tools = [{"function": {"name": "Read", "parameters": READ["input_schema"]}}]
    assert (
        ours == tool_router.ok("/chat_tokenize", messages=messages, tools=tools)["templated_text"]
    )


@pytest.mark.parametrize("as_blocks", [True, False])
def test_claude_codes_next_turn_hits_the_prefix_cache(tool_router, as_blocks):
    def turn(nonce, messages, **more):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", f"Rule {as_blocks}"]
        blocks = [text(line) | {"cache_control": {"type": "ephemeral"}} for line in lines]
        return create(
            tool_router,
            system=blocks if as_blocks else "\n".join(lines),
            messages=messages,
            tools=[READ],
            metadata={"user_id": nonce},
            **more,
        )

    tool_router.force(" north")
    history = [user(text("Fix the boat. " * 20)), system("900 tokens left")]
    first = turn("a1", history)
    history += [assistant(use("a")), user(result("a", "ok")), system([text("800 tokens left")])]
    second = turn("b2", history)
    assert prompt_tokens(second) == len(tool_router.shard.last_row.token_ids)
    assert second["usage"]["cache_read_input_tokens"] >= prompt_tokens(first) // 16 * 16
    salted = turn("c3", history, cache_salt=f"mine {as_blocks}")
    assert salted["usage"]["cache_read_input_tokens"] == 0


def test_a_last_assistant_message_is_continued(router):
    router.force(" north")
    assert prompt_of(router, messages=[HELLO, assistant(text("It is "))]).endswith("] It is")
    assert prompt_of(router, messages=[HELLO, assistant()]) == prompt_of(router)


def test_documents_and_search_results_are_text_with_their_labels():
    plain = {"type": "document", "source": {"type": "text", "data": "D"}, "title": "T"}
    nested = {"type": "document", "source": {"type": "content", "content": "E"}, "context": "C"}
    found = {"type": "search_result", "source": "S", "title": "U", "content": [text("F")]}
    assert chat_of(user(plain, nested, found)).messages[0]["content"].split("\n\n") == [
        "<document>\n<title>T</title>\nD\n</document>",
        "<document>\n<context>C</context>\nE\n</document>",
        "<search_result>\n<title>U</title>\n<source>S</source>\nF\n</search_result>",
    ]


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "ABC"), ({"type": "thinking_turns", "value": 1}, "BC"), (None, "BC")]
)
def test_thinking_goes_back_to_the_model_unless_it_is_cleared(keep, kept):
    chat = chat_of(
        HELLO,
        assistant(thought("A"), {"type": "redacted_thinking", "data": "xyz"}, text("Hi")),
        HELLO,
        assistant(thought("", signature_for("B")), use("a")),
        user(result("a", "ok")),
        assistant(thought("C"), use("b")),
        user(result("b", "ok")),
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]},
    )
    assert "".join(message.get("reasoning_content", "") for message in chat.messages) == kept


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({}, (None, None, None)),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, (True, 31999, None)),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            (True, None, "low"),
        ),
        ({"thinking": {"type": "disabled"}}, (False, None, None)),
        ({"messages": [HELLO, system([], output_config={"effort": "max"})]}, (None, None, "max")),
    ],
)
def test_the_thinking_settings_reach_the_chat(fields, settings):
    chat = chat_of(**fields)
    assert (chat.enable_thinking, chat.thinking_budget, chat.reasoning_effort) == settings


def test_a_system_message_can_last_for_one_turn():
    brief = [HELLO, system("Be brief", clear_at="next_user_message")]
    assert "Be brief" in str(chat_of(*brief).messages)
    assert "Be brief" not in str(chat_of(*brief, assistant(text("Hi")), HELLO).messages)


def test_messages_load_and_withdraw_tools():
    def offered(*messages):
        chat = chat_of(HELLO, *messages, tools=[READ, GREP | {"defer_loading": True}])
        return [tool["function"]["name"] for tool in chat.tools]

    def change(kind, name):
        return system([{"type": kind, "tool": {"type": "tool_reference", "name": name}}])

    found = user(result("a", [{"type": "tool_reference", "tool_name": "Grep"}]))
    assert offered() == ["Read"]
    assert offered(assistant(use("a")), found) == ["Read", "Grep"]
    assert offered(change("tool_addition", "Grep"), change("tool_removal", "Read")) == ["Grep"]


@pytest.mark.parametrize(
    ("choice", "count", "required"),
    [
        ({"type": "auto"}, 2, None),
        ({"type": "none"}, 0, None),
        ({"type": "any"}, 2, ["Read", "Grep"]),
        ({"type": "tool", "name": "Grep"}, 2, ["Grep"]),
    ],
)
def test_tool_choice(choice, count, required):
    chat = chat_of(tools=[READ, GREP], tool_choice=choice)
    assert (len(chat.tools), chat.required_tools) == (count, required)


def test_strict_examples_and_formats_reach_the_chat():
    chat = chat_of(tools=[READ | {"strict": True, "input_examples": [{"path": "é"}]}, GREP])
    assert chat.strict_tools == {"Read"}
    assert '{"path": "é"}' in chat.tools[0]["function"]["description"]
    form = {"type": "json_schema", "schema": {"type": "integer"}}
    for fields in ({"output_config": {"format": form}}, {"output_format": form}):
        assert "integer" in str(chat_of(**fields).output_format)


def test_on_a_server_with_adapters_claudes_names_mean_the_base_model():
    class Adapters(AdapterNames):
        names, load, unload = ("sql", "claude-tuned"), None, None

    app_state = MagicMock()
    app_state.engine.client.adapters = Adapters("base", MagicMock(adapter_slots=2))
    names = ("base", "claude-opus-4-5", "sql", "claude-tuned")
    assert [adapter_for(name, app_state) for name in names] == [None, None, "sql", "claude-tuned"]
    with pytest.raises(NotFoundError):
        adapter_for("sqll", app_state)


def test_count_tokens_counts_past_the_limit(tool_router):
    short, long = (
        tool_router.ok(COUNT, messages=[user(text("x" * length))])["input_tokens"]
        for length in (1, 100_001)
    )
    assert long - short == 100_000


@pytest.mark.slow
def test_images_their_count_and_the_models_defaults(start_vision_router):
    data = base64.b64encode(file_of(picture(32, 16))).decode()  # 8 tokens
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    link = "![](data:,stays-text)"
    messages = [user(text("A"), image, text(link)), assistant(use("a")), user(result("a", [image]))]
    with start_vision_router(generation_config={"temperature": 0.5, "top_k": 7}) as router:
        router.force(" north")
        prompt = prompt_of(router, messages=messages, top_k=3)
        row = router.shard.last_row
        assert router.ok(COUNT, messages=messages) == {"input_tokens": len(row.token_ids)}
    assert f"A<boi>{'<image>' * 8}<eoi>{link}" in prompt
    assert prompt.count("<image>") == 16
    assert (row.sampling.temperature, row.sampling.top_k) == (0.5, 3)
