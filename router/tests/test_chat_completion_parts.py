"""Reasoning, custom tools and broken calls in chat completions, as OpenAI's SDK reads them."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from outrider_router.api.openai.chat_deltas import DeltaBuilder
from outrider_router.outputs.chat_events import ToolCallArguments, ToolCallEnd, ToolCallStart
from tiny_tokenizers import hermes_call

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LAMP = {"type": "function", "function": {"name": "lamp"}}
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits a file."}}
CODE = 'def f():\n    return "é\\n" {}\n'


def parses(arguments):
    try:
        json.loads(arguments or "{}")  # as clients read empty arguments
    except ValueError:
        return False
    return True


@pytest.fixture(scope="module")
def both_ways(tool_router):
    """The whole completion, and the one that the SDK accumulates from the stream."""

    def ask(messages=HELLO, **fields):
        request = {"model": "tgi", "messages": messages, **fields}
        state, usage = ChatCompletionStreamState(), {"include_usage": True}
        for chunk in client.chat.completions.create(**request, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        return client.chat.completions.create(**request), state.current_completion_snapshot

    with openai.OpenAI(base_url=str(tool_router.base_url.join("/v1")), api_key="-") as client:
        yield ask


def force_thinking(router):
    script = router.force("<think>north south</think>east west</s>")
    return script.index(router.tokenizer.token_to_id("</think>")) + 1


def test_reasoning_has_both_names_and_is_counted_over_the_choices(tool_router, both_ways):
    thinking = force_thinking(tool_router)
    for completion in both_ways(n=3):
        assert completion.usage.completion_tokens_details.reasoning_tokens == 3 * thinking
        assert [
            (c.message.reasoning, c.message.reasoning_content, c.message.content)
            for c in completion.choices
        ] == [("north south", "north south", "east west")] * 3
    for completion in both_ways(max_tokens=2, extra_body={"include_reasoning": False}):
        assert completion.usage.completion_tokens_details.reasoning_tokens == 2
        assert not completion.choices[0].message.model_extra
    tool_router.force("east</s>")
    assert [one.usage.completion_tokens_details.reasoning_tokens for one in both_ways()] == [0, 0]


def test_each_chunk_counts_the_reasoning_so_far(tool_router):
    thinking = force_thinking(tool_router)
    options = {"continuous_usage_stats": True}
    *chunks, _ = tool_router.events(CHAT, messages=HELLO, stream=True, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts[0] < thinking < counts[-1]
    assert [chunk["usage"]["completion_tokens_details"] for chunk in chunks] == [
        {"reasoning_tokens": min(count, thinking)} for count in counts
    ]


@pytest.mark.parametrize("budget", [-1, 0, 7])
def test_a_thinking_budget_reaches_the_shard(tool_router, budget):
    tool_router.ok(CHAT, messages=HELLO, thinking_token_budget=budget, max_tokens=8)
    sampling = tool_router.shard.last_row.sampling
    sent = sampling.thinking_budget.max_tokens if sampling.HasField("thinking_budget") else -1
    assert sent == budget


def test_a_custom_call_comes_as_text_and_goes_back_into_the_prompt(tool_router, both_ways):
    tool_router.force(f"{hermes_call('patch', input=CODE)}\n{hermes_call('lamp', on=True)}</s>")
    for completion in both_ways(tools=[LAMP, PATCH]):
        (choice,) = completion.choices
        custom, function = choice.message.model_dump(warnings=False)["tool_calls"]
        assert (custom["type"], custom["custom"]) == ("custom", {"name": "patch", "input": CODE})
        assert function["function"]["arguments"] == '{"on": true}'
        assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": custom["id"], "content": "Done."}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [custom]}, result]
    prompt = tool_router.ok("/chat_tokenize", messages=messages, tools=[PATCH])["templated_text"]
    assert json.dumps({"input": CODE}, ensure_ascii=False) in prompt


@pytest.mark.parametrize(
    "choice", [PATCH, {"allowed_tools": {"mode": "required", "tools": [PATCH]}}]
)
def test_a_chosen_custom_tool_is_held_to_its_grammar(tool_router, choice):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "north|south"}}
    tool = {"type": "custom", "custom": {"name": "patch", "format": form}}
    tool_router.ok(CHAT, messages=HELLO, tools=[LAMP, tool], tool_choice=choice, max_tokens=1)
    grammar = tool_router.shard.last_row.sampling.grammar
    assert "north|south" in grammar
    assert "lamp" not in grammar


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom"}]}, "tools.0.custom"),
        ({"tools": [{"type": "function"}]}, "tools.0.function"),
        ({"tools": [LAMP | PATCH]}, "tools.0.custom"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "a", "format": {"type": "grammar"}}}]},
            "tools.0.custom.format.grammar",
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"type": "custom"}]}]},
            "messages.0.tool_calls.0.custom",
        ),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
    ],
)
def test_a_bad_field_is_named(tool_router, fields, param):
    response = tool_router.post(CHAT, json={"messages": HELLO} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("name", "tools"),
    [
        ("lamp", {"tools": [LAMP]}),
        ("patch", {"tools": [PATCH]}),
        ("f", {"functions": [{"name": "f"}]}),
    ],
)
def test_a_cut_call_can_never_be_run(tool_router, both_ways, name, tools):
    length = len(tool_router.force(f"Sure.{hermes_call(name, input='a')}"))
    for missing in (4, 8, 16):
        whole, streamed = (
            one.choices[0] for one in both_ways(max_tokens=length - missing, **tools)
        )
        for choice in (whole, streamed):
            assert (choice.finish_reason, choice.message.content) == ("length", "Sure.")
            assert choice.message.function_call is None
        assert whole.message.tool_calls is None
        assert not any(parses(one.function.arguments) for one in streamed.message.tool_calls or ())


def test_a_malformed_call_comes_back_as_text(tool_router, both_ways):
    broken = '<tool_call>\n{"name": "lamp", "arguments": {"on": yes}}\n</tool_call>'
    tool_router.force(f"{hermes_call('lamp', on=True)}{broken}</s>")
    whole, streamed = (one.choices[0] for one in both_ways(tools=[LAMP]))
    assert whole.message.content == streamed.message.content == broken
    assert [one.function.arguments for one in whole.message.tool_calls] == ['{"on": true}']
    assert [parses(one.function.arguments) for one in streamed.message.tool_calls] == [True, False]
    assert streamed.finish_reason == "stop"


@pytest.mark.parametrize("arguments", ["{}", '{"a": {"b": "} }"}} \n'])
def test_streamed_arguments_parse_only_once_the_call_is_whole(arguments):
    for size in range(1, len(arguments) + 1):
        builder = DeltaBuilder("", set(), with_reasoning=True, as_function_call=False)
        pieces = [arguments[at : at + size] for at in range(0, len(arguments), size)]
        sent = []
        for event in (ToolCallStart("1", "f"), *map(ToolCallArguments, pieces), ToolCallEnd(True)):
            assert not (sent and parses("".join(sent)))
            calls = builder.delta([event]).get("tool_calls", ())
            sent += [one["function"]["arguments"] for one in calls]
        assert "".join(sent) == arguments
