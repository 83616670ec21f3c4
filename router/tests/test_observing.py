"""Spans, metrics and the log, from a real router process."""

import json
import re
import secrets
import socket
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from collector import PROMPT_EXPORT, Collector
from servers import ROOT, open_request, wait_until

CALLER = "1234567890abcdef"
SECRET = "north"
CHAT = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
NATIVE = {"inputs": SECRET, "parameters": {"max_new_tokens": 3}}
TGI_METRICS = {
    "counter": "request_count request_success request_failure batch_inference_count "
    "batch_inference_success batch_inference_failure batch_concat",
    "gauge": "queue_size batch_current_size batch_current_max_tokens",
    "histogram": "request_duration request_validation_duration request_queue_duration "
    "request_inference_duration request_mean_time_per_token_duration batch_inference_duration "
    "batch_forward_duration batch_decode_duration batch_filter_duration batch_concat_duration "
    "request_input_length request_generated_tokens request_max_new_tokens batch_next_size",
    "summary": "request_skipped_tokens",
}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def watched_router(start_router, collector):
    flags = ("--otlp-endpoint", collector.grpc_url, "--json-output", "--max-batch-size", 4)
    with start_router("byte_level", *flags, env=PROMPT_EXPORT) as router:
        router.force(f" {SECRET}")
        yield router


@pytest.fixture
def watched(watched_router):
    watched_router.shard.steps.clear()
    yield watched_router
    watched_router.shard.before_step = lambda step: None
    watched_router.shard.gate.set()


def traced(router, path, body, flags="01", **headers):
    trace_id = secrets.token_hex(16)
    headers["traceparent"] = f"00-{trace_id}-{CALLER}-{flags}"
    return trace_id, router.post(path, json=body, headers=headers)


def log_line(router, response):
    def found():
        entries = map(json.loads, router.process.log.splitlines())
        return [e for e in entries if e.get("request_id") == response.headers["x-request-id"]]

    return wait_until(found)[-1]


def changes(router, before):
    after = router.metrics()
    return {name: value - before.get(name, 0) for name, value in after.items()}


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/", NATIVE, "compat_generate"),
        ("/generate", NATIVE, "generate"),
        ("/generate_stream", NATIVE, "generate_stream"),
        ("/v1/completions", {"prompt": SECRET, "max_tokens": 3}, "completions"),
        ("/v1/chat/completions", CHAT | {"stream": True}, "chat_completions"),
        ("/invocations", CHAT, "sagemaker_compatibility"),
        ("/vertex", {"instances": [NATIVE]}, "vertex_compatibility"),
    ],
)
def test_every_route_joins_its_callers_trace_and_counts_once(watched, collector, path, body, name):
    before = watched.metrics()
    trace_id, response = traced(watched, path, body)
    spans = {span.name: span for span in collector.trace(trace_id, name)}
    names = {span.id: span.name for span in spans.values()} | {CALLER: "caller"}
    assert {span.name: names[span.parent_id] for span in spans.values()} == {
        name: "caller",
        **({"apply_chat_template": name} if "messages" in body else {}),
        "validate": name,
        "tokenize": "validate",
        "schedule": name,
        "queued": "schedule",
        "prefill": "schedule",
        "decode": "schedule",
    }
    assert watched.shard.last_row.traceparent.startswith(f"00-{trace_id}-{spans['schedule'].id}")
    assert spans[name].attributes["gen_ai.usage.output_tokens"] == 3
    assert log_line(watched, response)["trace_id"] == trace_id
    counted = changes(watched, before)
    assert counted["tgi_request_count"] == counted["tgi_request_success"] == 1
    assert counted["outrider_token_gap_seconds_count"] == 2
    assert counted["outrider_time_to_first_token_seconds_count"] == 1


def test_the_handlers_span_has_tgis_attributes_and_the_conventions(watched, collector):
    body = {"prompt": [7] * 40, "max_tokens": 2, "temperature": 0.6, "seed": 5, "top_p": 0.9}
    watched.ok("/v1/completions", **body)
    before = watched.metrics()
    trace_id, response = traced(watched, "/v1/completions", body)
    *_, root = collector.trace(trace_id, "completions")
    assert root.resource["service.name"] == "text-generation-inference.router"
    assert {
        "seed": "Some(5)",
        "outrider.request_id": response.headers["x-request-id"],
        "http.response.status_code": 200,
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": "fake",
        "gen_ai.request.temperature": 0.6,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.request.max_tokens": 2,
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.cache_read.input_tokens": 32,
        "gen_ai.response.finish_reasons": ["length"],
    }.items() <= root.attributes.items()
    for name in ("total_time", "validation_time", "queue_time", "inference_time", "time_per_token"):
        assert re.fullmatch(r"\d+\.\d+ms", root.attributes[name])
    counted = changes(watched, before)
    assert counted["outrider_prompt_tokens_total"] == counted["tgi_request_input_length_sum"] == 40
    assert counted["outrider_cached_tokens_total"] == 32
    assert counted['tgi_batch_inference_success{method="decode"}'] == 1


@pytest.mark.parametrize(
    "header", ["junk", "", f"00-{'0' * 32}-{CALLER}-01", f"ff-{'5e' * 16}-{CALLER}-01", b"\xff\xfe"]
)
def test_a_bad_traceparent_starts_a_new_trace(watched, collector, header):
    response = watched.post("/generate", json=NATIVE, headers={"traceparent": header})
    assert response.status_code == 200
    *_, root = collector.trace(log_line(watched, response)["trace_id"], "generate")
    assert (root.parent_id, root.trace_id != "5e" * 16) == ("", True)


def test_a_caller_that_does_not_sample_gets_no_span(watched, collector):
    unsampled, response = traced(watched, "/generate", NATIVE, flags="00")
    assert log_line(watched, response)["trace_id"] == unsampled
    assert not watched.shard.last_row.traceparent
    collector.trace(traced(watched, "/generate", NATIVE)[0], "generate")
    assert unsampled not in {span.trace_id for span in collector.spans}


def test_spans_are_few_however_much_a_request_does(watched, collector):
    shard = watched.shard
    shard.before_step = lambda step: setattr(shard, "fail_next", len(shard.steps) % 40 == 0)
    body = {"instances": [CHAT | {"max_tokens": 200}] * 12}
    trace_id, response = traced(watched, "/vertex", body)
    assert response.status_code == 200
    rows = [row for step in shard.steps for row in step.new_rows]
    shard_spans = 2 * sum(bool(row.traceparent) for row in rows)
    assert len(rows) > 60 > len(collector.trace(trace_id, "vertex_compatibility")) + shard_spans


def test_no_text_of_a_client_reaches_a_span_or_the_log(watched, collector):
    grammar = {"grammar": {"type": "regex", "value": f"({SECRET}"}}
    for path, body, status in [
        ("/generate", {"inputs": SECRET, "parameters": {"stop": [SECRET]}}, 200),
        ("/generate", {"inputs": SECRET, "parameters": grammar}, 422),
        ("/v1/chat/completions", CHAT | {"tool_choice": SECRET}, 400),
        ("/v1/completions", {"prompt": "A", "logit_bias": {SECRET: 1}}, 400),
    ]:
        trace_id, response = traced(watched, path, body)
        assert response.status_code == log_line(watched, response)["status"] == status
        collector.trace(trace_id, path.removeprefix("/v1")[1:].replace("/", "_"))
    assert SECRET.encode() not in collector.raw
    assert SECRET not in watched.process.log


@pytest.mark.parametrize(
    ("given", "is_kept"), [('a-1"{x}\\', True), ("", False), ("a b", False), ("a" * 129, False)]
)
def test_a_request_id_is_taken_or_made(watched, given, is_kept):
    response = watched.post("/no%0Aroute", headers={"x-request-id": given})
    returned = response.headers["x-request-id"]
    assert returned == given if is_kept else re.fullmatch("[0-9a-f]{32}", returned)
    assert log_line(watched, response)["path"] == "/no\nroute"


def test_a_failure_of_ours_marks_the_span_and_is_counted_by_its_kind(watched, collector):
    before = watched.metrics()
    invalid, _ = traced(watched, "/generate", {"inputs": ""})
    watched.shard.before_step = lambda step: setattr(watched.shard, "fail_next", True)
    failed, response = traced(watched, "/generate", NATIVE)
    roots = [collector.trace(trace_id, "generate")[-1] for trace_id in (invalid, failed)]
    outcomes = [(root.attributes["error.type"], root.is_error) for root in roots]
    assert outcomes == [("validation", False), ("generation", True)]
    assert log_line(watched, response)["cause"] == "boom"
    counted = changes(watched, before)
    assert counted['tgi_request_failure{err="validation"}'] == 1
    assert counted['tgi_request_failure{err="generation"}'] == 1
    assert counted['outrider_http_responses_total{status="424"}'] == 1
    assert counted["tgi_request_success"] == 0


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_dropped_requests_stop_and_leave_no_gauge_up(watched, path):
    def gauges():
        now = watched.metrics()
        names = ("tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens")
        return [now[name] for name in (*names, 'outrider_kv_pages{state="held"}')]

    before = watched.metrics()
    watched.shard.before_step = lambda _: gauges()[:2] == [2, 4] and watched.shard.gate.clear()
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(open_request(watched, path, inputs="A"))
        wait_until(lambda: not watched.shard.gate.is_set())
        assert all(gauges())
    wait_until(lambda: not any(gauges()))
    wait_until(lambda: changes(watched, before)['tgi_request_failure{err="dropped"}'] == 6)


def test_tgis_metrics_have_their_exact_names_types_and_buckets(watched):
    text = watched.get("/metrics").text
    types = dict(re.findall(r"^# TYPE tgi_(\w+) (\w+)$", text, re.MULTILINE))
    assert types == {name: kind for kind, names in TGI_METRICS.items() for name in names.split()}
    assert list(text_string_to_metric_families(text))

    def bounds(name):
        return [float(le) for le in re.findall(rf'^{name}_bucket{{le="([^"+]+)"', text, re.M)]

    assert bounds("tgi_request_duration") == pytest.approx([1e-4 * 1.5**k for k in range(1, 36)])
    assert bounds("tgi_request_input_length")[99:] == pytest.approx([4095])
    assert bounds("tgi_batch_next_size") == list(range(1, 1025))


def test_the_dashboard_and_the_manual_name_only_real_metrics(watched):
    watched.ok("/generate", **NATIVE)
    text = watched.get("/metrics").text
    real = set(re.findall(r"^(?:# TYPE )?(\w+)", text, re.MULTILINE))
    for path in ("deploy/grafana-dashboard.json", "docs/observing.md"):
        named = set(re.findall(r"\b(?:tgi|outrider)_\w+", (ROOT / path).read_text()))
        assert len(named) > 10
        assert named <= real


def test_the_standard_variables_choose_http_the_sampler_and_the_name(start_router):
    env = PROMPT_EXPORT | {
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-team=llm",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
        "OTEL_SERVICE_NAME": "chat",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    with Collector() as own:
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = own.http_url
        with start_router("byte_level", "--trace-content", env=env) as router:
            router.force(" south")
            router.ok("/generate", **NATIVE)
            trace_id, _ = traced(router, "/generate", NATIVE)
            *_, root = own.trace(trace_id, "generate")
    assert {span.trace_id for span in own.spans} == {trace_id}
    assert own.headers["x-team"] == "llm"
    assert root.resource["service.name"] == "chat"
    assert root.resource["deployment.environment.name"] == "test"
    assert SECRET in root.attributes["gen_ai.input.messages"]
    assert "south" in root.attributes["gen_ai.output.messages"]


def test_requests_go_on_while_the_exporter_is_frozen_and_after_it_has_died(watched, collector):
    (exporter,) = (p for p in watched.process.children() if "exporter" in p.cmdline()[-1])
    exporter.suspend()
    for _ in range(60):  # more than its pipe holds
        watched.ok("/generate", **NATIVE)
    exporter.kill()
    count = len(collector.spans)
    wait_until(lambda: watched.ok("/generate", **NATIVE) and len(collector.spans) > count)


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_collector_that_never_answers_holds_nothing_up(start_router, protocol):
    env = PROMPT_EXPORT | {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",  # so whatever waited for it would wait for good
        "OTEL_BSP_MAX_QUEUE_SIZE": "32",
    }
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoint = f"127.0.0.1:{mute.getsockname()[1]}"
        with start_router("byte_level", "--otlp-endpoint", endpoint, env=env) as router:
            for _ in range(30):
                router.ok("/generate", **NATIVE)
            wait_until(lambda: "Queue full" in router.process.log)
            router.process.popen.terminate()
            assert router.process.popen.wait(30) == 0
