"""Sets up OpenTelemetry tracing, from TGI's flags and the OTEL_* variables.

The SDK reads those variables itself, with two exceptions. It has no public way to choose an
exporter, which `otlp_protocol` does without importing it. And its batch sizes' defaults can be
changed only by passing the final values.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from opentelemetry.trace import NoOpTracer, Tracer

from outrider_runtime.config import ObservabilityConfig
from outrider_runtime.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.sdk.trace.id_generator import IdGenerator

_TGI_SERVICE_NAME = "text-generation-inference.router"
_QUEUED_SPANS = 16384  # when 1,024 requests end at once, the SDK's 2,048 overflow
_BATCH_SPANS = 64  # encoding them holds the GIL, which the thread that feeds the device needs
_SECONDS_TO_FLUSH = 2


def wall_ns(perf_seconds: float) -> int:
    """A span's time, from a reading of `time.perf_counter`."""
    return time.time_ns() - int((time.perf_counter() - perf_seconds) * 1e9)


def otlp_protocol(settings: ObservabilityConfig) -> str | None:
    """None if tracing is off."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    is_enabled = settings.otlp_endpoint or _otlp_variable("ENDPOINT") or exporter
    if disabled or exporter == "none" or not is_enabled:
        return None
    if exporter not in ("", "otlp"):
        raise StartupError(f"OTEL_TRACES_EXPORTER is {exporter!r}; give otlp or none")
    protocol = _otlp_variable("PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise StartupError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; give grpc or http/protobuf"
        )
    return protocol


@contextmanager
def tracing(
    settings: ObservabilityConfig, about: Mapping[str, str | int], ids: "IdGenerator | None" = None
) -> Iterator[Tracer]:
    """`about` joins the resource. Every span is sampled: the router has chosen the requests."""
    if (protocol := otlp_protocol(settings)) is None:
        yield NoOpTracer()
        return
    try:
        provider = _provider(settings, protocol, about, ids)
    except Exception as error:  # the exporters have types of their own
        raise StartupError(f"an OTEL_* variable is not valid: {error}") from error
    try:
        yield provider.get_tracer("outrider")
    finally:  # a collector that does not answer must not hold up the exit
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_SECONDS_TO_FLUSH)


def _provider(
    settings: ObservabilityConfig,
    protocol: str,
    about: Mapping[str, str | int],
    ids: "IdGenerator | None",
) -> "TracerProvider":
    # Imported here, as the exporters are: a server without tracing starts sooner.
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    host, pid = socket.gethostname(), about.get("process.pid", os.getpid())
    defaults = {"service.name": _TGI_SERVICE_NAME, "host.name": host}
    fixed = {"service.instance.id": f"{host}-{pid}", "process.pid": pid, **about}
    if settings.otlp_service_name:
        fixed["service.name"] = settings.otlp_service_name
    resource = Resource.create({**defaults, **OTELResourceDetector().detect().attributes, **fixed})
    provider = TracerProvider(
        sampling.ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=ids
    )
    queued = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or _QUEUED_SPANS)
    batch = int(os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or min(_BATCH_SPANS, queued))
    exporter = _exporter(protocol, settings.otlp_endpoint)
    provider.add_span_processor(BatchSpanProcessor(exporter, queued, max_export_batch_size=batch))
    return provider


def _exporter(protocol: str, endpoint: str | None) -> "SpanExporter":
    for name in ("OTEL_EXPORTER_OTLP_COMPRESSION", "OTEL_EXPORTER_OTLP_TRACES_COMPRESSION"):
        if os.environ.get(name, "").strip().lower() == "none":  # which gRPC's exporter refuses
            del os.environ[name]
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    if endpoint and urlsplit(endpoint).path in ("", "/"):
        endpoint = f"{endpoint.rstrip('/')}/v1/traces"
    return over_http.OTLPSpanExporter(endpoint)


def _otlp_variable(name: str) -> str:
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{kind}{name}", "") for kind in ("TRACES_", ""))
    return next(filter(None, values), "").strip()
