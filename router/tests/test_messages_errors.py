"""Every error on Anthropic's routes is in Anthropic's form."""

import asyncio
import re
from types import SimpleNamespace

import anthropic
import httpx
import pytest

from anthropic_messages import (
    BASE,
    COUNT,
    HELLO,
    MESSAGES,
    assistant,
    error_of,
    read_events,
    sdk,
    text,
    user,
)
from outrider_router.api.app import create_http_server
from outrider_router.api.middleware.readiness import ReadinessMiddleware
from outrider_router.telemetry.spans import SpanSettings
from outrider_runtime.config import ServerConfig

SENT = SimpleNamespace(is_pending=False, failure=None)
TOOL = {"name": "f", "input_schema": {}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
CITED = {
    "type": "document",
    "source": {"type": "text", "data": "a"},
    "citations": {"enabled": True},
}
DAMAGED = {"type": "thinking", "thinking": "", "signature": "outrider?"}


@pytest.fixture(scope="module")
def keyed(start_router):
    flags = ("--api-key", "secret", "--payload-limit", 100_000, "--stream-keep-alive", 1)
    with start_router("byte_level", *flags, "--max-concurrent-requests", 1) as router:
        router.headers["x-api-key"] = "secret"
        router.force(" north")
        yield router
        assert "Traceback" not in router.process.log


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [assistant()]}, "empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'tool'"),
        ({"messages": [user({"type": ["text"]})]}, "messages.0"),
        ({"messages": [user(PDF)]}, "PDF"),
        ({"messages": [user(CITED)]}, "citations: is not supported"),
        ({"messages": [user({"type": "image", "source": {"type": "file"}})]}, "'file' is not"),
        ({"messages": [HELLO, assistant({"type": "server_tool_use"})]}, "'server_tool_use' is not"),
        ({"messages": [HELLO, assistant(DAMAGED), HELLO]}, "signature: is damaged"),
        ({"tools": [{"type": "web_search_20250305"}]}, "'web_search_20250305' is not supported"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20250825"]}]}, "allowed_callers"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "no tool g"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers: is not supported"),
    ],
)
def test_a_refusal_names_its_cause(keyed, path, fields, named):
    status, kind, message = error_of(keyed.post(path, json=BASE | fields))
    assert (status, kind) == (400, "invalid_request_error")
    assert named in message


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_refused_in_the_words_on_which_claude_code_compacts(keyed, stream):
    body = BASE | {"messages": [user(text("x" * 5000))], "stream": stream}
    count = keyed.ok(COUNT, **body)["input_tokens"]
    status, _, message = error_of(keyed.post(MESSAGES, json=body))
    assert (status, message) == (400, f"prompt is too long: {count} tokens > 4095 maximum")
    body["messages"] = [user(text("x y " * 24_000))]
    assert re.match("prompt is too long.*4095", error_of(keyed.post(MESSAGES, json=body))[2])


def test_the_key_may_be_in_either_header(keyed):
    for options in ({"api_key": "secret"}, {"default_headers": {"authorization": "Bearer secret"}}):
        with sdk(keyed, **options) as client:
            assert client.messages.create(**BASE).stop_reason == "max_tokens"
    with sdk(keyed, api_key="other") as client:
        for call in (lambda: client.messages.create(**BASE), client.models.list):
            with pytest.raises(anthropic.AuthenticationError) as caught:
                call()
            assert error_of(caught.value.response)[:2] == (401, "authentication_error")


def test_errors_before_the_route(keyed):
    responses = {
        (404, "not_found_error"): keyed.post(f"{MESSAGES}/batches", json={}),
        (405, "invalid_request_error"): keyed.get(MESSAGES),
        (413, "request_too_large"): keyed.post(MESSAGES, json=BASE | {"system": "x" * 100_000}),
        (415, "invalid_request_error"): keyed.post(MESSAGES, content="{}"),
        (403, "permission_error"): keyed.post(MESSAGES, headers={"origin": "https://a.example"}),
    }
    assert [error_of(response)[:2] for response in responses.values()] == list(responses)
    allowed = keyed.post(MESSAGES, json=BASE, headers={"origin": "http://localhost:3000"})
    assert "request-id" in allowed.headers["access-control-expose-headers"].split(", ")


def test_an_idle_stream_gets_pings_and_a_request_over_the_limit_529(keyed):
    keyed.shard.hold_at(len(keyed.shard.steps) + 2)
    body = BASE | {"max_tokens": 20, "stream": True}
    with keyed.stream("POST", MESSAGES, json=body) as response:
        events = read_events(response.iter_lines())
        try:
            assert {"type": "ping"} in events
            refused = keyed.post(MESSAGES, json=BASE)
        finally:
            keyed.shard.gate.set()
        assert list(events)[-1] == {"type": "message_stop"}
    assert error_of(refused)[:2] == (529, "overloaded_error")
    assert refused.headers["retry-after"] == "1"


def test_a_failure_in_a_stream_is_an_error_event_that_the_sdk_raises(keyed, monkeypatch):
    first_step = len(keyed.shard.steps)

    def fail_later(step):
        keyed.shard.logprob = float("nan") if len(keyed.shard.steps) > first_step + 3 else -0.5

    monkeypatch.setattr(keyed.shard, "logprob", -0.5)
    monkeypatch.setattr(keyed.shard, "before_step", fail_later)
    with sdk(keyed, api_key="secret") as client:
        stream = client.messages.create(**BASE | {"max_tokens": 20}, stream=True)
        assert next(stream).type == "message_start"
        with pytest.raises(anthropic.APIStatusError) as caught:
            list(stream)
    assert caught.value.body["error"]["type"] == "api_error"


def test_a_model_that_is_not_there_yet_is_an_error_that_clients_retry():
    async def post():
        readiness = ReadinessMiddleware(None, ServerConfig())
        readiness.close("the model is still loading")
        app = create_http_server(readiness, ServerConfig(), SpanSettings()).config.app

        async def connected(scope, receive, send):
            await app(scope | {"state": {"delivery": SENT}}, receive, send)

        async with httpx.AsyncClient(transport=httpx.ASGITransport(connected)) as client:
            return await client.post(f"http://localhost{MESSAGES}", json=BASE)

    assert error_of(asyncio.run(post())) == (503, "overloaded_error", "the model is still loading")
