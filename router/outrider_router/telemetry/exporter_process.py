"""The process that sends the router's spans, from the trees on its standard input.

The SDK takes as long over a request's spans as the router does over the rest of that request, and
in a thread it would hold the GIL meanwhile.
"""

import os
import signal
import sys
from typing import cast

import msgspec
from opentelemetry.context import Context
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider_router.telemetry.records import SpanTree
from outrider_runtime.config import ObservabilityConfig, from_json
from outrider_runtime.errors import StartupError
from outrider_runtime.logs import start_logging
from outrider_runtime.tracing import tracing

_MAX_BATCH_BYTES = 3 << 20  # a gRPC collector refuses a whole batch that is over 4 MiB


class _GivenIds(IdGenerator):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


def _replay(tree: SpanTree, tracer: Tracer, ids: _GivenIds) -> None:
    contexts: dict[int | None, Context] = {
        None: TraceContextTextMapPropagator().extract(tree.caller, Context())
    }
    ids.trace_id, begun = int(tree.trace_id, 16), []
    for record in tree.spans:
        ids.span_id, parent = record.id, contexts[record.parent_id]
        kind = SpanKind.SERVER if record.parent_id is None else SpanKind.INTERNAL
        span = tracer.start_span(record.name, parent, kind, record.attributes, (), record.start_ns)
        if record.error is not None:
            span.set_status(StatusCode.ERROR, record.error)
        contexts[record.id] = set_span_in_context(span, Context())
        begun.append((span, record.end_ns or tree.spans[0].end_ns))
    for span, end_ns in reversed(begun):  # whoever has the root then has them all
        span.end(end_ns)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # it ends with its input, after the drain
        signal.signal(number, signal.SIG_IGN)
    settings = from_json(sys.stdin.buffer.readline(), ObservabilityConfig)
    start_logging("router", settings)
    about: dict[str, str | int] = {"outrider.component": "router", "process.pid": os.getppid()}
    ids, decode = _GivenIds(), msgspec.json.Decoder(SpanTree).decode
    try:
        with tracing(settings, about, ids) as tracer:
            print(flush=True)
            unflushed = 0
            for line in sys.stdin.buffer:
                # The SDK bounds its batches and its queue by count, and content is large.
                if (
                    settings.trace_content
                    and (unflushed := unflushed + len(line)) > _MAX_BATCH_BYTES
                ):
                    cast(sdk.Tracer, tracer).span_processor.force_flush()
                    unflushed = len(line)
                if line.endswith(b"\n"):  # a killed router leaves half a line
                    _replay(decode(line), tracer, ids)
    except StartupError as error:
        print(error.message, flush=True)


if __name__ == "__main__":
    main()
