"""The log and the span of a refused request say why, and hold none of the user's text."""

import ast
import json
import re
import secrets
from pathlib import Path

import pytest

import outrider_router
from collector import PROMPT_EXPORT, Collector
from outrider_router import errors
from outrider_router.api.error_responses import report_error
from outrider_router.api.tgi.errors import TgiErrors
from outrider_router.telemetry.redaction import redact
from outrider_router.telemetry.request_context import RequestContext
from servers import wait_until

SECRET = "zq4111"
KEY = {"authorization": "Bearer key"}
CHAT = {"messages": [{"role": "user", "content": SECRET}]}
TOOL = {"type": "function", "function": {"name": "f"}}
NO_TOOL = {"type": "function", "function": {"name": SECRET}}
REGEX = {"grammar": {"type": "regex", "value": f"({SECRET}"}}
TEMPLATE = "{{ raise_exception('I will not answer ' + messages[0].content) }}"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(start_router, collector):
    flags = ("--otlp-endpoint", collector.grpc_url, "--json-output", "--api-key", "key\n")
    flags += ("--max-concurrent-requests", 1)
    with start_router("byte_level", *flags, template=TEMPLATE, env=PROMPT_EXPORT) as router:
        yield router


def log_line(server, response):
    def found():
        entries = map(json.loads, server.process.log.splitlines())
        return [e for e in entries if e.get("request_id") == response.headers["x-request-id"]]

    return wait_until(found)[0]


@pytest.mark.parametrize(
    ("path", "body", "headers", "cause"),
    [
        ("/v1/chat/completions", CHAT, {}, "the chat template refused the messages: *"),
        (
            "/v1/chat/completions",
            CHAT | {"tools": [TOOL], "tool_choice": NO_TOOL},
            {},
            "tool_choice: * has no function *",
        ),
        ("/v1/chat/completions", {}, {}, "messages: missing"),
        ("/v1/completions", {"prompt": "A", "logit_bias": {SECRET: "x"}}, {}, "logit_bias.*"),
        ("/v1/completions", {"prompt": {SECRET: 1}}, {}, "prompt: must be a string"),
        ("/generate", {"inputs": "A", "parameters": REGEX}, {}, "the grammar cannot be used: *"),
        (
            "/generate",
            {"inputs": SECRET, "parameters": {"top_n_tokens": 99}},
            {},
            "top_n_tokens: * is over this server's limit of *",
        ),
        ("/generate", {}, {"content-encoding": SECRET}, "send it uncompressed"),
        ("/generate", {}, {"authorization": f"Bearer {SECRET}"}, "the API key is wrong"),
        ("/generate", {}, {"authorization": SECRET}, "the API key is missing"),
        ("/generate", {}, {"origin": f"https://{SECRET}.example"}, "page's origin (*) may not"),
        ("/generate", {}, {"origin": "null"}, "serve the page from localhost"),
    ],
)
def test_a_refusal_has_its_cause_in_the_log_and_the_span(
    server, collector, path, body, headers, cause
):
    trace_id = secrets.token_hex(16)
    headers = KEY | headers | {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    response = server.post(path, json=body, headers=headers)
    entry = log_line(server, response)
    assert entry["status"] == response.status_code >= 400
    assert cause in entry["cause"]
    assert "--cors-allow-origin *" not in entry["cause"]
    *_, root = collector.trace(trace_id, path.removeprefix("/v1")[1:].replace("/", "_"))
    assert (root.attributes["outrider.cause"], root.is_error) == (entry["cause"], False)
    assert SECRET not in server.process.log
    assert SECRET.encode() not in collector.raw


def test_an_overload_and_a_failure_in_a_stream_have_their_causes(server):
    server.force(" north")
    server.shard.hold_at(5)
    body = {"inputs": SECRET, "parameters": {"max_new_tokens": 500}}
    with server.stream("POST", "/generate_stream", json=body, headers=KEY) as stream:
        wait_until(lambda: not server.shard.gate.is_set())
        refused = log_line(server, server.post("/generate", json=body, headers=KEY))
        server.shard.before_step = lambda step: setattr(server.shard, "fail_next", True)
        server.shard.gate.set()
        stream.read()
    server.shard.before_step = lambda step: None
    assert (refused["status"], "limit of *" in refused["cause"]) == (429, True)
    failed = log_line(server, stream)
    assert (failed["status"], failed["failure"], failed["cause"]) == (200, "generation", "boom")


@pytest.mark.parametrize("kind", [errors.GenerationError, errors.UnavailableError])
def test_a_fault_of_ours_that_quotes_the_request_is_redacted_too(kind, caplog):
    with RequestContext(method="POST").current():
        event = report_error(
            {"error_format": TgiErrors()}, kind(f"there is no adapter {SECRET}")
        ).body
    assert SECRET in event["error"]
    assert caplog.records[-1].fields["cause"] == "there is no adapter *"


def test_white_space_around_the_key_is_no_part_of_it(server):
    assert server.get("/info", headers={"authorization": "Bearer  key"}).status_code == 200


def test_a_refused_get_is_logged_without_the_name_in_its_path(server):
    entry = log_line(server, server.get(f"/v1/models/{SECRET}?key={SECRET}"))
    assert (entry["method"], entry["path"], entry["status"]) == ("GET", "/v1/models/*", 401)
    assert SECRET not in server.process.log


@pytest.mark.parametrize(
    ("message", "redacted"),
    [
        (f"image 2: it cannot be decoded: {SECRET}", "*: it cannot be decoded: *"),
        (f"there is no adapter {'my notes ' * 10**6}", "there is no adapter *"),
        ("there is no adapter 4111111111111111", "there is no adapter *"),
        ("words that the source has, in an order that it has not", "*"),
        ("there is no adapter user", "there is no adapter *"),
        ("there is no adapter user: stop: yes: no", "there is no adapter *"),
        ("there is no adapter name.max.user", "there is no adapter *"),
        ("tool_choice: tools has no function stop", "tool_choice: * has no function *"),
    ],
    ids=["nested", "long", "digits", "unknown", "word", "words", "dotted", "field"],
)
def test_only_the_sources_own_text_is_kept(message, redacted):
    assert redact(message) == redacted


def test_every_error_that_the_source_spells_out_keeps_its_words_and_loses_its_values():
    kinds = {name for name in dir(errors) if name.endswith("Error")} - {"StartupError"}
    messages = [
        node.args[-1]
        for path in Path(outrider_router.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in kinds and node.args
    ]
    written = [node.values for node in messages if isinstance(node, ast.JoinedStr)]
    assert len(written) > 30
    for parts in written:
        pieces = [part.value if isinstance(part, ast.Constant) else SECRET for part in parts]
        redacted = redact("".join(pieces))
        assert SECRET not in redacted
        assert all(piece in redacted for piece in pieces if piece != SECRET), pieces


def test_a_shards_refusal_keeps_its_words_too():
    source = Path(__file__).parents[2] / "shard_server/outrider_shard/sampling/grammar.py"
    (words,) = re.findall(r' = f"(.*)\{cause\}"', source.read_text())
    assert redact(words + SECRET) == words + "*"
