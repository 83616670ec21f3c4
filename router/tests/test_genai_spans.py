"""What a chat's span says, in OpenTelemetry's GenAI conventions, through a real collector."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from collector import PROMPT_EXPORT, Collector
from outrider_router.telemetry.content import MAX_ATTRIBUTE_BYTES, TRUNCATED, content_attributes
from servers import open_request, wait_until
from tiny_tokenizers import TOOL_TEMPLATES

CHAT = "/v1/chat/completions"
INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
# Every text of the client and of the model has "secret" in it.
SCHEMA = {"type": "object", "properties": {"secret_city": {"type": "string"}}}
FUNCTION = {"name": "secret_tool", "description": "secret use"}
EARLIER, NEW = {"secret_city": "secret Oslo"}, {"secret_city": "secret Rome"}
CALL = {"name": "secret_tool", "arguments": json.dumps(EARLIER)}
ANSWER = (
    "<think>secret plan</think>secret words<tool_call>\n"
    f"{json.dumps({'name': 'secret_tool', 'arguments': NEW})}\n</tool_call></s>"
)
BODIES = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "secret rules"},
            {"role": "user", "content": "secret question"},
            {
                "role": "assistant",
                "reasoning_content": "secret thought",
                "tool_calls": [{"id": "secret_id", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "secret_id", "content": "secret result"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
    },
    "/v1/responses": {
        "instructions": "secret rules",
        "input": [
            {"role": "user", "content": "secret question"},
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "secret thought"}],
            },
            {"type": "function_call", "call_id": "secret_id", **CALL},
            {"type": "function_call_output", "call_id": "secret_id", "output": "secret result"},
        ],
        "tools": [{"type": "function", "parameters": SCHEMA, "strict": False, **FUNCTION}],
    },
    "/v1/messages": {
        "model": "fake",
        "max_tokens": 500,
        "system": "secret rules",
        "messages": [
            {"role": "user", "content": "secret question"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "secret thought", "signature": ""},
                    {
                        "type": "tool_use",
                        "id": "secret_id",
                        "name": "secret_tool",
                        "input": EARLIER,
                    },
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "secret_id", "content": "secret result"}
                ],
            },
        ],
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
    },
}


def text(content):
    return {"type": "text", "content": content}


def tool_call(call_id, arguments):
    return {"type": "tool_call", "id": call_id, "name": "secret_tool", "arguments": arguments}


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | fields


@pytest.fixture(scope="module")
def traced(start_router):
    """A router that records content."""
    with Collector() as collector:
        flags = ("--otlp-endpoint", collector.grpc_url, "--trace-content")
        template = TOOL_TEMPLATES["hermes"]
        with start_router("with_markers", *flags, template=template, env=PROMPT_EXPORT) as router:
            router.collector = collector
            yield router


def span_of(router, path, body, headers=()):
    """The attributes of the handler's span, and the response."""
    trace_id = secrets.token_hex(16)
    headers = dict(headers, traceparent=f"00-{trace_id}-{'1' * 16}-01")
    response = router.post(path, json=body, headers=headers)
    name = path.removeprefix("/v1")[1:].replace("/", "_")
    return router.collector.trace(trace_id, name)[-1].attributes, response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_tool_loop_reads_the_same_on_every_api(traced, path, stream):
    script = traced.force(ANSWER)
    span, response = span_of(traced, path, BODIES[path] | {"stream": stream})
    assert response.status_code == 200, response.text
    messages = json.loads(span[INPUT])
    if path == CHAT:
        assert messages.pop(0) == {"role": "system", "parts": [text("secret rules")]}
        assert "gen_ai.system_instructions" not in span
    else:
        assert json.loads(span["gen_ai.system_instructions"]) == [text("secret rules")]
    thought = {"type": "reasoning", "content": "secret thought"}
    result = {"type": "tool_call_response", "id": "secret_id", "response": "secret result"}
    assert messages == [
        {"role": "user", "parts": [text("secret question")]},
        {"role": "assistant", "parts": [thought, tool_call("secret_id", EARLIER)]},
        {"role": "tool", "parts": [result]},
    ]
    definition = {"type": "function", "parameters": SCHEMA} | FUNCTION
    assert json.loads(span["gen_ai.tool.definitions"]) == [definition]
    (output,) = json.loads(span[OUTPUT])
    call_id, plan = output["parts"][-1]["id"], {"type": "reasoning", "content": "secret plan"}
    parts = [plan, text("secret words"), tool_call(call_id, NEW)]
    assert output == {"role": "assistant", "parts": parts, "finish_reason": "tool_call"}
    assert f'"{call_id}"' in response.text
    assert f'"id":"{span["gen_ai.response.id"]}"' in response.text
    assert span["gen_ai.operation.name"] == "chat"
    assert span["gen_ai.response.finish_reasons"] == ["tool_call"]
    assert span["gen_ai.usage.output_tokens"] == len(script)
    thinking = script.index(traced.tokenizer.token_to_id("</think>")) + 1
    assert span["gen_ai.usage.reasoning.output_tokens"] == thinking
    assert span.get("gen_ai.request.stream", False) is stream
    assert not span.keys() & {TRUNCATED, "gen_ai.output.type", "gen_ai.conversation.id"}


def test_a_response_that_continues_another_names_it_and_has_the_history(traced):
    traced.force(" north</s>")
    first = traced.ok("/v1/responses", input="A")["id"]
    body = {"input": "B", "previous_response_id": first, "tools": [{"type": "custom", "name": "c"}]}
    span, _ = span_of(traced, "/v1/responses", body)
    assert span["gen_ai.request.previous_response.id"] == first
    assert [one["role"] for one in json.loads(span[INPUT])] == ["user", "assistant", "user"]
    assert [one["type"] for one in json.loads(span["gen_ai.tool.definitions"])] == ["custom"]
    assert "gen_ai.system_instructions" not in span


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_that_fails_has_the_output_so_far(traced, path):
    traced.force(" north")
    shard, last_step = traced.shard, len(traced.shard.steps) + 12
    shard.before_step = lambda _: setattr(shard, "fail_next", len(shard.steps) > last_step)
    try:
        span, response = span_of(traced, path, BODIES[path] | {"stream": True})
    finally:
        shard.before_step, shard.fail_next = lambda _: None, False
    assert (response.status_code, span["error.type"]) == (200, "generation")
    assert span["gen_ai.response.finish_reasons"] == ["error"]
    assert "north north" in span[OUTPUT]


def test_no_content_leaves_without_the_flag(start_router):
    with Collector() as collector:
        flags, template = ("--otlp-endpoint", collector.grpc_url), TOOL_TEMPLATES["hermes"]
        with start_router("with_markers", *flags, template=template, env=PROMPT_EXPORT) as router:
            router.collector = collector
            router.force(ANSWER)
            for path, body in BODIES.items():
                for stream in (False, True):
                    span, _ = span_of(router, path, body | {"stream": stream})
                    assert span["gen_ai.response.finish_reasons"] == ["tool_call"]
                    assert span["gen_ai.usage.reasoning.output_tokens"]
                span, _ = span_of(router, path, body | {"tool_choice": {"name": "secret_other"}})
                assert span["http.response.status_code"] == 400
            span_of(router, CHAT, asking("secret", reasoning_effort="secret", stop=["secret!"]))
            assert "secret" not in router.process.log
    assert b"secret" not in collector.raw


@pytest.mark.parametrize(
    ("fields", "headers", "name", "value"),
    [
        ({"response_format": {"type": "json_object"}}, {}, "output.type", "json"),
        ({"guided_choice": ["a"]}, {}, "output.type", "text"),
        ({"reasoning_effort": "high"}, {}, "request.reasoning.level", "high"),
        ({"n": 2}, {}, "response.finish_reasons", ["length", "length"]),
        ({}, {"x-claude-code-session-id": "s" * 999}, "conversation.id", "s" * 256),
        ({"session_id": "b"}, {"session-id": "s"}, "conversation.id", "b"),
        ({}, {"session-id": "s", "thread-id": "t"}, "conversation.id", "t"),
    ],
)
def test_what_a_request_asks_for_is_named(traced, fields, headers, name, value):
    traced.force(" north")
    assert span_of(traced, CHAT, asking("A", **fields), headers)[0][f"gen_ai.{name}"] == value


def test_a_refused_chat_has_its_messages_and_no_images_bytes(traced):
    urls = ("data:image/png;base64,PIXELS", "https://me:PIXELS@example.invalid/a.png?key=PIXELS")
    images = [{"image_url": {"url": url, "detail": "low"}} for url in urls]
    body = asking([f"Look ![]({urls[0]})", images[1]])
    broken = {"id": "1", "function": {"name": "secret_tool", "arguments": '{"a": '}}
    body["messages"] += [
        {"role": "assistant", "tool_calls": [broken]},
        {"role": "tool", "tool_call_id": "1", "content": images[:1]},
    ]
    span, response = span_of(traced, CHAT, body)
    assert "takes no images" in response.text
    blob = {"type": "blob", "modality": "image", "mime_type": "image/png", "content": ""}
    uri = {"type": "uri", "modality": "image", "uri": "https://example.invalid/a.png"}
    assert [message["parts"] for message in json.loads(span[INPUT])] == [
        [text("Look "), blob, uri],
        [tool_call("1", '{"a": ')],
        [{"type": "tool_call_response", "id": "1", "response": [blob]}],
    ]
    assert OUTPUT not in span
    assert b"PIXELS" not in traced.collector.raw


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_a_client_that_leaves_has_the_output_so_far(traced, path, stream):
    traced.force(" north")
    spans, shard = traced.collector.spans, traced.shard
    count = len(spans)
    shard.hold_at(len(shard.steps) + 12)
    with open_request(traced, path, **BODIES[path], stream=stream):
        wait_until(lambda: not shard.gate.is_set())
    try:
        (span,) = wait_until(
            lambda: [s.attributes for s in spans[count:] if "error.type" in s.attributes]
        )
    finally:
        shard.gate.set()
    (output,) = json.loads(span[OUTPUT])
    assert (span["error.type"], span["gen_ai.response.finish_reasons"]) == ("dropped", ["error"])
    assert output["finish_reason"] == "error"
    assert "north north" in output["parts"][0]["content"]
    assert "secret question" in span[INPUT]
    assert span["gen_ai.response.id"]


def test_large_conversations_that_end_together_all_keep_their_spans(traced):
    """The collector takes 4 MiB at once. The requests are refused, which keeps them quick."""
    image = {"image_url": "data:,"}
    bodies = [asking([f"start{'x' * size}end", image]) for size in [5 << 20] + [450_000] * 24]
    (exporter,) = (p for p in traced.process.children() if "exporter" in p.cmdline()[-1])
    before = traced.metrics().get('tgi_request_failure{err="validation"}', 0)
    exporter.suspend()
    with ThreadPoolExecutor(len(bodies)) as pool:
        try:
            results = pool.map(lambda body: span_of(traced, CHAT, body)[0], bodies)
            wait_until(
                lambda: traced.metrics()['tgi_request_failure{err="validation"}'] == before + 25
            )
        finally:
            exporter.resume()
        largest, *others = results
    cut = json.loads(largest[INPUT])[0]["parts"][0]["content"]
    assert largest[TRUNCATED]
    assert cut.startswith("startx") and "characters omitted]" in cut and cut.endswith("xend")
    assert {len(json.loads(one[INPUT])[0]["parts"][0]["content"]) for one in others} == {450_008}


def test_a_message_with_too_many_parts_keeps_its_first():
    parts = [text(str(number)) for number in range(20_000)]
    attributes = content_attributes({INPUT: [{"parts": parts}]}, MAX_ATTRIBUTE_BYTES)
    assert attributes[TRUNCATED]
    assert json.loads(attributes[INPUT]) == [{"parts": parts[:512]}]


@pytest.mark.parametrize("max_bytes", [100, 4096, MAX_ATTRIBUTE_BYTES])
def test_content_over_the_limit_stays_json_and_keeps_the_newest(max_bytes):
    messages = [{"role": str(n), "parts": [text('🐟"\0' * 40)]} for n in range(1500)]
    messages.append({"role": "last", "parts": []})
    attributes = content_attributes({INPUT: messages}, max_bytes)
    kept = json.loads(attributes[INPUT])
    assert attributes[TRUNCATED]
    assert max_bytes - 600 < len(attributes[INPUT].encode()) <= max_bytes
    assert kept == messages[-len(kept) :]
