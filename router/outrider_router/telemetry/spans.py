"""One HTTP request's spans, as plain records. `exporter_process.py` gives them to the SDK."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outrider_router.telemetry.content import Content
from outrider_router.telemetry.records import Span, SpanTree
from outrider_runtime.tracing import wall_ns

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

_SPANS_OF_A_NAME = 3  # a request may hold hundreds of instances
MAX_ID_CHARS = 256  # of an id that a client has chosen
# Codex sends the first two, and Claude Code the last.
_CONVERSATION_HEADERS = (b"thread-id", b"session-id", b"x-claude-code-session-id")
_W3C = TraceContextTextMapPropagator()

logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes bad headers


class SpanSettings(NamedTuple):
    """Which requests are traced, and where their spans go."""

    sampler: "Sampler | None" = None  # without one, tracing is off
    send: Callable[[SpanTree, Callable[[], Content] | None], None] = lambda tree, content: None
    model_name: str = ""
    with_content: bool = False


class Trace:
    """A request's spans. If it is not sampled, it has no `root`, and its spans are None."""

    def __init__(self, settings: SpanSettings | None = None) -> None:
        self.settings = settings or SpanSettings()
        self.id: str | None = None
        self.root: Span | None = None
        self.conversation_id: str | None = None
        self._tree = SpanTree("", {}, [])

    def begin(self, name: str, headers: Mapping[bytes, bytes]) -> None:
        keys = (key for key in (b"traceparent", b"tracestate") if key in headers)
        carrier = {key.decode(): headers[key].decode("latin-1") for key in keys}
        sampler = self.settings.sampler
        if not (carrier or sampler):
            return
        context = _W3C.extract(carrier, Context())
        trace_id = get_current_span(context).get_span_context().trace_id
        if sampler is not None:
            trace_id = trace_id or random.getrandbits(128)
            decided = sampler.should_sample(context, trace_id, name, SpanKind.SERVER)
            if decided.decision.is_sampled():  # type: ignore[no-untyped-call]
                self.root = Span(name, _new_id(), None, time.time_ns())
                self._tree = SpanTree(f"{trace_id:032x}", carrier, [self.root])
                self.conversation_id = _conversation_id(headers)
        self.id = f"{trace_id:032x}" if trace_id else None

    def end(self, content: Callable[[], Content]) -> None:
        """`content` is for the root. It is called later, in a thread, and only if it is wanted."""
        if self.root is not None:
            self.root.end_ns = time.time_ns()
            self.settings.send(self._tree, content if self.settings.with_content else None)

    @contextmanager
    def span(self, name: str, parent: Span | None = None) -> Iterator[Span | None]:
        """Under the root, unless `parent` is given."""
        span = self._add(name, parent or self.root, time.time_ns())
        try:
            yield span
        finally:
            if span is not None:
                span.end_ns = time.time_ns()

    def add_phases(self, parent: Span, starts: tuple[float, float, float], ended_at: float) -> None:
        """The times are `time.perf_counter`'s. A phase that was not reached starts at infinity."""
        marks = (*starts, math.inf)
        for place, name in enumerate(("queued", "prefill", "decode")):
            start, end = marks[place], min(marks[place + 1], ended_at)
            if start < end and (span := self._add(name, parent, wall_ns(start))):
                span.end_ns = wall_ns(end)

    def traceparent(self, span: Span | None) -> str:
        return "" if span is None else f"00-{self.id}-{span.id:016x}-01"

    def _add(self, name: str, parent: Span | None, start_ns: int) -> Span | None:
        spans = self._tree.spans
        if parent is None or [span.name for span in spans].count(name) == _SPANS_OF_A_NAME:
            return None
        spans.append(Span(name, _new_id(), parent.id, start_ns))
        return spans[-1]


def _conversation_id(headers: Mapping[bytes, bytes]) -> str | None:
    named = (headers[name] for name in _CONVERSATION_HEADERS if name in headers)
    return next(named, b"").decode("latin-1")[:MAX_ID_CHARS] or None


def _new_id() -> int:
    return random.getrandbits(64) or 1
