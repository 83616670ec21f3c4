"""One HTTP request as an operator sees it: in the metrics, as a span and as a line of the log."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from outrider_router import errors
from outrider_router.telemetry import metrics
from outrider_router.telemetry.content import Content
from outrider_router.telemetry.spans import MAX_ID_CHARS, SpanSettings, Trace

_FAILURES: dict[type[Exception], str] = {  # any other is "validation"
    errors.TemplateError: "template",
    errors.OverloadedError: "overloaded",
    errors.GenerationError: "generation",
    errors.EngineError: "generation",
    errors.UnavailableError: "incomplete",
    errors.ClientGoneError: "dropped",
    errors.UnauthorizedError: "unauthorized",
    errors.ForbiddenError: "forbidden",
}
_SERVER_FAILURES = ("generation", "incomplete")
_AUTH_FAILURES = ("unauthorized", "forbidden")
_LOGGED_PATH_CHARS = 100
_MODEL_PATH = "/v1/models/"  # and a name
CLIENT_LEFT = "the client has left"

log = logging.getLogger(__name__)
_current = ContextVar["RequestContext"]("request_context")


class Handler(NamedTuple):
    """What a route is called in traces."""

    span_name: str
    operation: str | None = None  # in the GenAI conventions; None if it generates nothing
    is_batch: bool = False  # a request has several instances, so no one chat describes it


class EngineReport(Protocol):
    """What the engine can say about a request, once that has ended."""

    def durations(self) -> Sequence[float]:
        """In the order of `metrics.DURATIONS`."""

    def span_attributes(self, settings: SpanSettings) -> dict[str, Any]: ...

    def content(self, *, with_prompts: bool) -> Content:
        """Called in a thread."""


class ChatReport(Protocol):
    """What a traced request's chat was, even if it never reached the engine."""

    def span_attributes(self) -> dict[str, Any]: ...

    def content(self) -> Content:
        """Called in a thread."""


@dataclass
class TokenCounts:
    """Sums over an HTTP request's engine requests: a forced tool call has two, and Vertex many."""

    prompt_tokens: int = 0
    scheduled_prompt_tokens: int = 0  # fewer, if it ended while some prompts still waited
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    first_token_at: float = math.inf


@dataclass
class RequestContext:
    """Collects what is known of an HTTP request, and reports it at the end."""

    request_id: str = ""
    method: str = ""
    path: str = ""
    handler: Handler | None = None
    trace: Trace = field(default_factory=Trace)
    status: int | None = None
    is_answered: bool = False
    usage: TokenCounts = field(default_factory=TokenCounts)
    engine_report: EngineReport | None = None  # of its last engine request
    chat_report: ChatReport | None = None
    is_stream: bool = False
    _arrived_at: float = field(default_factory=time.perf_counter)
    _failure: str | None = None
    _cause: str | None = None
    _response_ids: dict[str, str | None] = field(default_factory=dict)

    @contextmanager
    def current(self) -> Iterator[None]:
        """For the request's task, and those that it starts. It is reported at the end."""
        token = _current.set(self)
        try:
            yield
        except Exception as error:
            self.note_failure(errors.GenerationError(), type(error).__name__)
            raise
        finally:
            _current.reset(token)
            self._report()
            # A connection's timers keep copies of the context.
            self.engine_report = self.chat_report = None

    def set_handler(self, handler: Handler) -> None:
        """For a path whose meaning depends on the model."""
        self.handler = handler
        if self.trace.root is not None:
            self.trace.root.name = handler.span_name

    def note_response(
        self,
        response_id: str,
        *,
        conversation_id: str | None = None,
        previous_id: str | None = None,
    ) -> None:
        """A dialect's ids, for the span. `previous_id` is of the response that this continues."""
        if self.trace.root is not None:
            conversation_id = conversation_id and conversation_id[:MAX_ID_CHARS]
            self._response_ids = {
                "gen_ai.response.id": response_id,
                "gen_ai.conversation.id": conversation_id,
                "gen_ai.request.previous_response.id": previous_id,
            }

    def note_failure(self, error: Exception, cause: str) -> None:
        """`cause` goes to the log and the span, so it must hold none of the user's text."""
        self._failure, self._cause = _FAILURES.get(type(error), "validation"), cause

    def note_dropped(self, cause: str) -> None:
        """The connection ended before the whole response was sent."""
        self._failure, self._cause = "dropped", cause

    def _report(self) -> None:
        if not self.is_answered and self._failure is None:
            self.note_dropped(CLIENT_LEFT)
        if self._failure == "dropped":
            self.status = None  # the client never got the response that had this status
        if self.method == "POST":
            self._count()
        if self.method == "POST" or self._failure is not None:
            self._log()
        if (root := self.trace.root) is not None:
            root.attributes = self._attributes()
            root.error = self._cause if self._failure in _SERVER_FAILURES else None
            self.trace.end(partial(_content, self.chat_report, self.engine_report))

    def _count(self) -> None:
        if self.status is not None:
            metrics.RESPONSES.labels(self.status).inc()
        if not (self.handler and self.handler.operation) or self._failure in _AUTH_FAILURES:
            return
        metrics.REQUESTS.inc()
        if self.usage.first_token_at < math.inf:
            metrics.FIRST_TOKEN.observe(self.usage.first_token_at - self._arrived_at)
        if self._failure is not None:
            metrics.FAILURES.labels(self._failure).inc()
        elif self.engine_report is not None:
            metrics.SUCCESSES.inc()
            metrics.GENERATED.observe(self.usage.output_tokens)
            durations = self.engine_report.durations()
            for histogram, seconds in zip(metrics.DURATIONS, durations, strict=True):
                histogram.observe(seconds)

    def _log(self) -> None:
        path = f"{_MODEL_PATH}*" if self.path.startswith(_MODEL_PATH) else self.path
        fields = {
            "request_id": self.request_id,
            "trace_id": self.trace.id,
            "method": None if self.method == "POST" else self.method,
            "path": path[:_LOGGED_PATH_CHARS],
            "status": self.status,
            "failure": self._failure,
            "cause": self._cause,
            "seconds": round(time.perf_counter() - self._arrived_at, 4),
        }
        if self.engine_report is not None:
            fields["prompt_tokens"] = self.usage.prompt_tokens
            fields["cached_tokens"] = self.usage.cached_tokens
            fields["generated_tokens"] = self.usage.output_tokens
        level = logging.ERROR if self._failure in _SERVER_FAILURES else logging.INFO
        log.log(level, "request", extra={"fields": _without_none(fields)})

    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "http.request.method": self.method,
            "http.route": self.path,
            "http.response.status_code": self.status,
            "error.type": self._failure,
            "outrider.cause": self._cause,
            "outrider.request_id": self.request_id,
            "gen_ai.conversation.id": self.trace.conversation_id,
            **_without_none(self._response_ids),
        }
        if self.handler and self.handler.operation:
            found["gen_ai.operation.name"] = self.handler.operation
            found["gen_ai.provider.name"] = "outrider"
            found["gen_ai.request.model"] = self.trace.settings.model_name
            found["gen_ai.request.stream"] = self.is_stream or None
        if self.chat_report is not None:
            found |= self.chat_report.span_attributes()
        if self.engine_report is not None:
            found |= self.engine_report.span_attributes(self.trace.settings)
            found["gen_ai.usage.input_tokens"] = self.usage.scheduled_prompt_tokens
            found["gen_ai.usage.cache_read.input_tokens"] = self.usage.cached_tokens
            found["gen_ai.usage.output_tokens"] = self.usage.output_tokens
            found["gen_ai.usage.reasoning.output_tokens"] = self.usage.reasoning_tokens or None
            if self.usage.draft_tokens:
                found["outrider.draft_tokens"] = self.usage.draft_tokens
                found["outrider.accepted_draft_tokens"] = self.usage.accepted_draft_tokens
        if self.usage.first_token_at < math.inf:
            seconds = self.usage.first_token_at - self._arrived_at
            found["gen_ai.response.time_to_first_chunk"] = seconds
        return _without_none(found)


def log_connection_failure(status: int | None, cause: str) -> None:
    """For a refusal or a drop outside any request's handler. `cause` holds no user's text."""
    fields = {"status": status, "failure": "validation" if status else "dropped", "cause": cause}
    log.info("request", extra={"fields": _without_none(fields)})


def current_request_context() -> RequestContext:
    """Outside a request, one that is never reported."""
    return _current.get(None) or RequestContext()


def _content(chat: ChatReport | None, engine: EngineReport | None) -> Content:
    generated = engine.content(with_prompts=chat is None) if engine else {}
    return {**(chat.content() if chat else {}), **generated}


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
