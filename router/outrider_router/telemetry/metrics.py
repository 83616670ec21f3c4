"""Every metric of the process. Those of TGI keep its names and its buckets."""

import re
from collections.abc import Iterator, Sequence

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector, Summary
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.scheduler import SchedulerStats
from outrider_router.shard_client.limits import Limits
from outrider_router.telemetry.histogram import Histogram, HistogramFamily

# For each metric, its samples: the name, the labels and the value.
Snapshot = list[list[tuple[str, dict[str, str], float]]]

_NOT_SUMMED = ("process_start_time_seconds", "process_max_fds")
MEDIA_TYPE = "text/plain; version=0.0.4"
_SECONDS = [0.0001 * 1.5**k for k in range(1, 36)]
_METHODS = ("prefill", "decode")

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
_REGISTRY = CollectorRegistry()
ProcessCollector(registry=_REGISTRY)


def _counter(name: str, help_text: str, **label: Sequence[str]) -> Counter:
    """The values of its label that are given show from the start, at 0."""
    counter = Counter(name, help_text, list(label), registry=_REGISTRY)
    for values in label.values():
        for value in values:
            counter.labels(value)
    return counter


def _gauge(name: str, help_text: str, *labels: str) -> Gauge:
    return Gauge(name, help_text, labels, registry=_REGISTRY)


def _histogram(name: str, help_text: str, bounds: Sequence[float] = _SECONDS) -> Histogram:
    histogram = Histogram(bounds)
    _REGISTRY.register(HistogramFamily(name, help_text, [], {(): histogram}))
    return histogram


def _by_method(name: str, help_text: str) -> dict[str, Histogram]:
    members = {method: Histogram(_SECONDS) for method in _METHODS}
    labelled: dict[tuple[str, ...], Histogram] = {(m,): h for m, h in members.items()}
    _REGISTRY.register(HistogramFamily(name, help_text, ["method"], labelled))
    return members


REQUESTS = _counter("tgi_request_count", "Requests to generate that have ended")
SUCCESSES = _counter("tgi_request_success", "Those that were answered in full")
FAILURES = _counter(
    "tgi_request_failure",
    "Those that were not",
    err=["validation", "overloaded", "template", "incomplete", "generation", "dropped"],
)
DURATIONS = (  # in the order of `RequestTimes`
    _histogram("tgi_request_duration", "From the validation to the answer"),
    _histogram("tgi_request_validation_duration", "Tokenizing and checking"),
    _histogram("tgi_request_queue_duration", "Waiting for the first step"),
    _histogram("tgi_request_inference_duration", "From the first step to the last token"),
    _histogram("tgi_request_mean_time_per_token_duration", "That time for each token"),
)
INPUT_LENGTH = _histogram("tgi_request_input_length", "Tokens of a prompt", [])
MAX_NEW_TOKENS = _histogram("tgi_request_max_new_tokens", "Tokens that an output may have", [])
GENERATED = _histogram("tgi_request_generated_tokens", "Tokens of an answer", [])
_SKIPPED = Summary(
    "tgi_request_skipped_tokens", "A row's drafts kept in a pass", registry=_REGISTRY
)

_STEPS = _counter("tgi_batch_inference_count", "Steps sent to the shards", method=_METHODS)
_SUCCEEDED = _counter("tgi_batch_inference_success", "Steps that ran", method=_METHODS)
_FAILED = _counter("tgi_batch_inference_failure", "Steps failed or lost", method=_METHODS)
_JOINS = _counter(
    "tgi_batch_concat",
    "Steps in which requests joined others that decode",
    reason=["backpressure", "wait_exceeded", "chunking"],
)
_STEP_TIME = _by_method("tgi_batch_inference_duration", "A step's forward and decode durations")
_FORWARD_TIME = _by_method("tgi_batch_forward_duration", "A step's time in the shard")
_UPDATE_TIME = _by_method("tgi_batch_decode_duration", "Turning a step's tokens into text")
_FILTER_TIME = _by_method("tgi_batch_filter_duration", "Planning a step that requests have left")
_JOIN_TIME = _by_method("tgi_batch_concat_duration", "Planning a step that requests join")
_ADMITTED = _histogram("tgi_batch_next_size", "Requests admitted in a step", range(1, 1025))
_QUEUED = _gauge("tgi_queue_size", "Requests that wait")
_RUNNING = _gauge("tgi_batch_current_size", "Requests that run")
_RUNNING_TOKENS = _gauge("tgi_batch_current_max_tokens", "The tokens that they may come to have")

FIRST_TOKEN = _histogram("outrider_time_to_first_token_seconds", "From a request's arrival")
TOKEN_GAP = _histogram("outrider_token_gap_seconds", "Between two tokens of an output")
PROMPT_TOKENS = _counter("outrider_prompt_tokens", "Of requests that ran, cached ones included")
CACHED_TOKENS = _counter("outrider_cached_tokens", "Prompt tokens found in the prefix cache")
OUTPUT_TOKENS = _counter("outrider_generated_tokens", "Of requests that have ended")
_DRAFTS = _counter("outrider_draft_tokens", "Tokens that speculation has guessed")
_ACCEPTED_DRAFTS = _counter("outrider_accepted_draft_tokens", "Those that were right")
IMAGES = _counter("outrider_images", "Media items in requests")
_ENCODER_RUNS = _counter("outrider_encoder_runs", "Inputs that an encoder-decoder has encoded")
SENT_IMAGES = _counter("outrider_sent_images", "Media items decoded and sent to the shards")
AUDIO_SECONDS = _counter("outrider_audio_seconds", "Of recordings that were transcribed")
INCOMPLETE_AUDIO_SECONDS = _counter(
    "outrider_incomplete_audio_seconds", "Those of them on which the model kept failing"
)
RESTARTS = _counter("outrider_restarts", "Restarts survived", component=["router", "shards"])
RESPONSES = _counter("outrider_http_responses", "Answers to POST requests", status=[])
_PREEMPTIONS = _counter("outrider_preemptions", "Requests put back for lack of KV pages")
_PAGES = _gauge("outrider_kv_pages", "Held by requests, cached for later ones, or free", "state")
_HOST_PAGES = _gauge("outrider_host_kv_pages", "Pages that are cached in host memory")
_LOADED = _counter("outrider_loaded_kv_pages", "Pages that were brought back from there")
MOVED = _counter("outrider_moved_requests", "Requests that left a lost replica for another")
_REPLICA_READY = _gauge("outrider_replica_ready", "1 while its shards serve", "replica")
_REPLICA_REQUESTS = _gauge("outrider_replica_requests", "That wait or run", "replica")
_READY = _gauge("outrider_ready", "1 while /health answers 200")


def fit_buckets(limits: Limits) -> None:
    for histogram, limit in (
        (INPUT_LENGTH, limits.max_input_tokens),
        (MAX_NEW_TOKENS, limits.max_total_tokens),
        (GENERATED, limits.max_total_tokens),
    ):
        histogram.reset([limit / 100 * step for step in range(1, 101)])


def count_scheduled_step(step: pb.Step, seconds: float) -> None:
    method = _method(step)
    _STEPS.labels(method).inc()
    for transfer in step.transfers:
        _LOADED.inc(0 if transfer.to_host or transfer.group else len(transfer.pages))
    if step.released_rows:
        _FILTER_TIME[method].observe(seconds)
    if step.HasField("sequences"):
        _ADMITTED.observe(len(step.sequences.lengths) // 4)
    if step.new_rows:
        _ADMITTED.observe(len(step.new_rows))
        _ENCODER_RUNS.inc(len(step.encoder_runs))
        if step.decode.rows:
            _JOINS.labels("chunking").inc()
            _JOIN_TIME[method].observe(seconds)


def count_finished_step(step: pb.Step, result: pb.StepResult, router_seconds: float) -> None:
    method, shard_seconds = _method(step), result.seconds
    _SUCCEEDED.labels(method).inc()
    _STEP_TIME[method].observe(shard_seconds + router_seconds)
    _FORWARD_TIME[method].observe(shard_seconds)
    _UPDATE_TIME[method].observe(router_seconds)
    if accepted := list(result.accepted_drafts):
        _DRAFTS.inc(len(accepted) * step.decode.draft_tokens)
        _ACCEPTED_DRAFTS.inc(sum(accepted))
        for count in accepted:
            _SKIPPED.observe(count)


def count_failed_step(step: pb.Step) -> None:
    _FAILED.labels(_method(step)).inc()


def snapshot() -> Snapshot:
    """This process's values, for another's `exposition`."""
    return [[sample[:3] for sample in metric.samples] for metric in _REGISTRY.collect()]


def exposition(
    replicas: Sequence[tuple[bool, SchedulerStats]],
    others: Sequence[Snapshot] = (),
    *,
    is_ready: bool,
) -> bytes:
    """Each replica comes with whether it is up. `others` are those of other processes, to add.

    Gauges are read now, so none can be left behind by a request that ends oddly.
    """
    for number, (is_up, stats) in enumerate(replicas):
        _REPLICA_READY.labels(number).set(is_up)
        _REPLICA_REQUESTS.labels(number).set(stats.waiting + stats.running)
    load = SchedulerStats(*map(sum, zip(*(stats for _, stats in replicas), strict=True)))
    _QUEUED.set(load.waiting)
    _RUNNING.set(load.running)
    _RUNNING_TOKENS.set(load.running_max_tokens)
    _PAGES.labels("held").set(load.held_pages)
    _PAGES.labels("cached").set(load.cached_pages)
    _PAGES.labels("free").set(load.free_pages)
    _HOST_PAGES.set(load.host_pages)
    _PREEMPTIONS.reset()
    _PREEMPTIONS.inc(load.preemptions)
    _READY.set(is_ready)
    text = prometheus_client.generate_latest(_Sum(others))
    return re.sub(rb"\b(tgi_\w+)_total\b", rb"\1", text)  # TGI's counters have no such suffix


class _Sum(Collector):
    def __init__(self, others: Sequence[Snapshot]) -> None:
        self._others = others

    def collect(self) -> Iterator[Metric]:
        for index, metric in enumerate(_REGISTRY.collect()):
            samples = {(sample.name, *sample.labels.values()): sample for sample in metric.samples}
            for other in () if metric.name in _NOT_SUMMED else self._others:
                for name, labels, value in other[index]:
                    known = samples.get(key := (name, *labels.values()))
                    samples[key] = Sample(name, labels, value + (known.value if known else 0))
            metric.samples = list(samples.values())
            yield metric


def _method(step: pb.Step) -> str:
    return (
        "prefill" if step.HasField("sequences") or step.prefill.rows or step.encodes else "decode"
    )
