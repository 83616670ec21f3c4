"""What /v1/messages answers, whole and streamed."""

import pytest
from anthropic import beta_tool

from anthropic_messages import (
    BASE,
    HELLO,
    MESSAGES,
    assistant,
    both_ways,
    create,
    events_of,
    sdk,
    text,
)
from outrider_router.api.anthropic.signatures import thinking_in

WEATHER = {"name": "weather", "input_schema": {"properties": {"city": {"type": "string"}}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
USE = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
THINKS = {"chat_template_kwargs": {"think": True}}


def says(router, words):
    """Z ends the output."""
    return len(router.force(f"{words}Z"))


def test_text_ends_the_turn_and_a_huge_max_tokens_is_no_error(tool_router):
    count = says(tool_router, " north south")
    message = both_ways(tool_router, max_tokens=128_000)
    assert (message["content"], message["stop_reason"]) == ([text(" north south")], "end_turn")
    assert (message["model"], message["usage"]["output_tokens"]) == ("fake", count)


def test_the_stop_sequence_is_reported(tool_router):
    says(tool_router, " north south east")
    message = both_ways(tool_router, stop_sequences=["west", "uth e"])
    assert message["content"] == [text(" north so")]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", "uth e")


def test_the_end_of_the_context_is_told_from_max_tokens(tool_router):
    tool_router.force(" north")
    assert both_ways(tool_router, max_tokens=2)["stop_reason"] == "max_tokens"
    long = [{"role": "user", "content": "x" * 4060}]
    assert both_ways(tool_router, messages=long)["stop_reason"] == "model_context_window_exceeded"


def test_max_tokens_0_only_fills_the_cache(tool_router):
    tool_router.force(" north")
    system = "warm up " * 20
    message = both_ways(tool_router, max_tokens=0, system=system)
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")
    assert message["usage"]["output_tokens"] == 0
    assert create(tool_router, system=system)["usage"]["cache_read_input_tokens"] > 100


@pytest.mark.parametrize("eager", [False, True])
def test_thinking_text_and_calls_are_blocks_in_their_order(tool_router, eager):
    says(tool_router, f"Hm.</think>Wait.{CALL}{CALL}")
    message = both_ways(tool_router, tools=[WEATHER | {"eager_input_streaming": eager}], **THINKS)
    thinking, *others = message["content"]
    assert (thinking["thinking"], others) == ("Hm.", [text("Wait."), USE, USE])
    assert thinking["signature"]
    assert message["stop_reason"] == "tool_use"
    assert 0 < message["usage"]["output_tokens_details"]["thinking_tokens"] < 10


def test_parallel_calls_can_be_turned_off(tool_router):
    says(tool_router, CALL + CALL)
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    content = both_ways(tool_router, tools=[WEATHER], tool_choice=choice)["content"]
    assert [block for block in content if block["type"] == "tool_use"] == [USE]


def test_omitted_thinking_travels_in_the_signature(tool_router):
    says(tool_router, "Hm, é.</think>Yes")
    thinking = {"type": "adaptive", "display": "omitted"}
    block, answer = both_ways(tool_router, thinking=thinking, **THINKS)["content"]
    assert (block["thinking"], thinking_in(block["signature"])) == ("", "Hm, é.")
    assert answer == text("Yes")


def test_a_cut_call_is_no_block(tool_router):
    count = len(tool_router.force(f"Wait.{CALL[:-18]}"))
    message = both_ways(tool_router, tools=[WEATHER], max_tokens=count)
    assert (message["content"], message["stop_reason"]) == ([text("Wait.")], "max_tokens")


def test_a_malformed_call_is_text(tool_router):
    broken = CALL.replace('"Oslo"}}', '"Oslo" oops')
    says(tool_router, broken)
    message = both_ways(tool_router, tools=[WEATHER])
    assert (message["content"], message["stop_reason"]) == ([text(broken)], "end_turn")


def test_a_cut_call_that_was_streamed_eagerly_is_never_closed(tool_router):
    count = len(tool_router.force(CALL[:-18]))
    beta = {"anthropic-beta": "other,fine-grained-tool-streaming-2025-05-14"}
    _, start, *deltas, end, _ = events_of(tool_router, beta, tools=[WEATHER], max_tokens=count)
    assert start["content_block"]["name"] == "weather"
    assert "".join(event["delta"]["partial_json"] for event in deltas) == '{"city": "Os'
    assert end["delta"]["stop_reason"] == "max_tokens"


@pytest.mark.parametrize(("eager", "reason"), [(False, "tool_use"), (True, "end_turn")])
def test_a_stream_with_a_malformed_call_in_it_does_not_ask_to_run_it(tool_router, eager, reason):
    says(tool_router, f'{CALL[:-18]}" ]</tool_call>{CALL}')
    tools = [WEATHER | {"eager_input_streaming": eager}]
    *_, end, _ = events_of(tool_router, tools=tools, max_tokens=400)
    assert end["delta"]["stop_reason"] == reason


def test_a_prefill_is_not_repeated(tool_router):
    says(tool_router, " south")
    message = both_ways(tool_router, messages=[HELLO, assistant(text("north"))])
    assert message["content"] == [text(" south")]


def test_the_sdk_reads_the_request_id_the_models_and_the_beta_routes(tool_router):
    says(tool_router, "Hi")
    with sdk(tool_router, default_headers={"x-request-id": "mine"}) as client:
        message = client.beta.messages.create(**BASE)
        count = client.beta.messages.count_tokens(model="fake", messages=[HELLO])
        (model,) = client.models.list()
        assert client.models.retrieve("claude-haiku-4-5") == model
    assert (message._request_id, count._request_id) == ("mine", "mine")
    type(model).model_validate(model.to_dict())
    assert (model.id, model.max_input_tokens) == ("fake", 4095)
    assert tool_router.get("/v1/models").json()["object"] == "list"  # OpenAI's, without the header


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_goes_on_without_a_thread(tool_router, stream):
    says(tool_router, CALL)
    cities = []

    @beta_tool
    def weather(city: str) -> str:
        cities.append(city)
        says(tool_router, "Cold")
        return "2 degrees"

    with sdk(tool_router) as client:
        fields = BASE | {"max_tokens": 500, "tools": [weather], "stream": stream}
        last = client.beta.messages.tool_runner(**fields).until_done()
    assert (cities, last.content[0].text) == (["Oslo"], "Cold")


def test_it_is_counted_and_documented_as_chat_is(tool_router):
    says(tool_router, "Hi")
    before = tool_router.metrics()["tgi_request_success"]
    create(tool_router)
    assert tool_router.metrics()["tgi_request_success"] == before + 1
    route = tool_router.get("/api-doc/openapi.json").json()["paths"][MESSAGES]["post"]
    assert "AnthropicError" in str(route["responses"]["4XX"])
