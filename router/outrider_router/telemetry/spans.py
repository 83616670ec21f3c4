"""One HTTP request's spans."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self

from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    NoOpTracer,
    Span,
    SpanKind,
    Tracer,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider_proto.process.tracing import wall_ns
from outrider_router.generation import Answer

_SPANS_OF_A_NAME = 3  # a request may hold hundreds of queries
_W3C = TraceContextTextMapPropagator()


class SpanSettings(NamedTuple):
    tracer: Tracer = NoOpTracer()
    model_name: str = ""
    with_content: bool = False


class Trace:
    """If the request is not sampled, all its spans are inert and cost next to nothing."""

    def __init__(self, settings: SpanSettings | None = None, root: Span = INVALID_SPAN) -> None:
        self.settings = settings or SpanSettings()
        self.root = root
        self._counts = Counter[str]()

    @classmethod
    def begin(cls, settings: SpanSettings, name: str, headers: Mapping[bytes, bytes]) -> Self:
        names = (name for name in (b"traceparent", b"tracestate") if name in headers)
        carrier = {name.decode(): headers[name].decode("latin-1") for name in names}
        caller = _W3C.extract(carrier, Context())
        return cls(settings, settings.tracer.start_span(name, caller, SpanKind.SERVER))

    @property
    def id(self) -> str | None:
        context = self.root.get_span_context()
        return f"{context.trace_id:032x}" if context.is_valid else None

    @contextmanager
    def span(self, name: str, parent: Span | None = None) -> Iterator[Span]:
        """An error is not recorded here: its message may quote the prompt."""
        span = self._start(name, parent or self.root)
        try:
            yield span
        finally:
            span.end()

    def add_phases(self, parent: Span, answer: Answer) -> None:
        """Those that the answer's first choice has reached."""
        first, now = answer.generations[0], time.perf_counter()
        ended_at = first.last_token_at if first.finished else now
        marks = (answer.queued_at, first.begun_at, first.first_token_at, ended_at)
        for place, name in enumerate(("queued", "prefill", "decode")):
            start, end = marks[place], min(marks[place + 1], ended_at)
            if start < math.inf and start < end:
                self._start(name, parent, wall_ns(start)).end(wall_ns(end))

    def _start(self, name: str, parent: Span, start_ns: int | None = None) -> Span:
        if not parent.is_recording() or self._counts[name] == _SPANS_OF_A_NAME:
            return INVALID_SPAN
        self._counts[name] += 1
        context = set_span_in_context(parent, Context())
        return self.settings.tracer.start_span(name, context, start_time=start_ns)


def traceparent(span: Span) -> str:
    """Empty unless the span is sampled."""
    carrier: dict[str, str] = {}
    if span.is_recording():
        _W3C.inject(carrier, set_span_in_context(span, Context()))
    return carrier.get("traceparent", "")
