"""One HTTP request as an operator sees it: in the metrics, as a span and as a line of the log."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outrider_router import errors
from outrider_router.engine.request_output import RequestOutput
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.telemetry import attributes, metrics
from outrider_router.telemetry.spans import Trace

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
_OUR_FAULTS = ("generation", "incomplete")
_NOT_LET_IN = ("unauthorized", "forbidden")
_LOGGED_PATH_CHARS = 100
_MODEL_PATH = "/v1/models/"  # and a name
CLIENT_LEFT = "the client has left"

log = logging.getLogger(__name__)
_current = ContextVar["RequestContext"]("exchange")


class Handler(NamedTuple):
    span_name: str
    operation: str | None = None  # in the GenAI conventions; None if it generates nothing


@dataclass
class RequestContext:
    request_id: str = ""
    method: str = ""
    path: str = ""
    handler: Handler | None = None
    trace: Trace = field(default_factory=Trace)
    status: int | None = None
    is_answered: bool = False
    _arrived_at: float = field(default_factory=time.perf_counter)
    _failure: str | None = None
    _cause: str | None = None
    _last: tuple[GenerateRequest, RequestOutput] | None = (
        None  # a forced tool call takes two, and Vertex many
    )
    _adapter: str | None = None
    _first_token_at: float = math.inf
    _prompt_tokens: int = 0
    _cached_tokens: int = 0
    _output_tokens: int = 0
    _draft_tokens: int = 0
    _accepted_draft_tokens: int = 0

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
            self._last = None  # a connection's timers keep copies of the context

    @contextmanager
    def scheduling(
        self, query: GenerateRequest, answer: RequestOutput, adapter: str | None = None
    ) -> Iterator[str]:
        """Around an answer's time in the engine. It gives the parent for the shard's spans."""
        self._last, self._adapter = (query, answer), adapter
        with self.trace.span("schedule") as span:
            try:
                yield self.trace.traceparent(span)
            finally:
                self._count_tokens(query, answer)
                if span is not None:
                    self.trace.add_phases(span, answer)

    def note_failure(self, error: Exception, cause: str) -> None:
        """`cause` goes to the log and the span, so it must hold none of the user's text."""
        self._failure, self._cause = _FAILURES.get(type(error), "validation"), cause

    def note_dropped(self, cause: str) -> None:
        """The connection ended before the whole answer was sent."""
        self._failure, self._cause = "dropped", cause

    def _count_tokens(self, query: GenerateRequest, answer: RequestOutput) -> None:
        generations = answer.generations
        for generation in generations[:: query.choices]:
            length = len(generation.choice.prompt_ids)
            metrics.INPUT_LENGTH.observe(length)
            metrics.MAX_NEW_TOKENS.observe(generation.choice.max_new_tokens)
            if generation.begun_at < math.inf:
                self._prompt_tokens += length
                self._cached_tokens += generation.cached_tokens
                metrics.PROMPT_TOKENS.inc(length)
                metrics.CACHED_TOKENS.inc(generation.cached_tokens)
        self._output_tokens += answer.generated_tokens
        metrics.OUTPUT_TOKENS.inc(answer.generated_tokens)
        self._draft_tokens += sum(g.draft_tokens for g in generations)
        self._accepted_draft_tokens += sum(g.accepted_draft_tokens for g in generations)
        self._first_token_at = min(self._first_token_at, *(g.first_token_at for g in generations))

    def _report(self) -> None:
        if not self.is_answered and self._failure is None:
            self.note_dropped(CLIENT_LEFT)
        if self._failure == "dropped":
            self.status = None  # no answer has arrived that it would be true of
        if self.method == "POST":
            self._count()
        if self.method == "POST" or self._failure is not None:
            self._log()
        if (root := self.trace.root) is not None:
            root.attributes = self._attributes()
            root.error = self._cause if self._failure in _OUR_FAULTS else None
            self.trace.end()

    def _count(self) -> None:
        if self.status is not None:
            metrics.RESPONSES.labels(self.status).inc()
        if not (self.handler and self.handler.operation) or self._failure in _NOT_LET_IN:
            return
        metrics.REQUESTS.inc()
        if self._first_token_at < math.inf:
            metrics.FIRST_TOKEN.observe(self._first_token_at - self._arrived_at)
        if self._failure is not None:
            metrics.FAILURES.labels(self._failure).inc()
        elif self._last is not None:
            metrics.SUCCESSES.inc()
            metrics.GENERATED.observe(self._output_tokens)
            for histogram, seconds in zip(metrics.DURATIONS, self._last[1].times(), strict=True):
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
        if self._last is not None:
            fields["prompt_tokens"] = self._prompt_tokens
            fields["cached_tokens"] = self._cached_tokens
            fields["generated_tokens"] = self._output_tokens
        level = logging.ERROR if self._failure in _OUR_FAULTS else logging.INFO
        log.log(level, "request", extra={"fields": _known(fields)})

    def _attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "http.request.method": self.method,
            "http.route": self.path,
            "http.response.status_code": self.status,
            "error.type": self._failure,
            "outrider.cause": self._cause,
            "outrider.request_id": self.request_id,
        }
        if self.handler and self.handler.operation:
            found["gen_ai.operation.name"] = self.handler.operation
            found["gen_ai.provider.name"] = "outrider"
            found["gen_ai.request.model"] = self.trace.settings.model_name
        if self._last is not None:
            query, answer = self._last
            found |= attributes.of_query(query, answer)
            found["gen_ai.response.model"] = self._adapter or self.trace.settings.model_name
            found["gen_ai.usage.input_tokens"] = self._prompt_tokens
            found["gen_ai.usage.cache_read.input_tokens"] = self._cached_tokens
            found["gen_ai.usage.output_tokens"] = self._output_tokens
            if self._draft_tokens:
                found["outrider.draft_tokens"] = self._draft_tokens
                found["outrider.accepted_draft_tokens"] = self._accepted_draft_tokens
            if answer.finished:
                found |= attributes.of_outcome(answer)
            if self.trace.settings.with_content:
                found |= attributes.of_content(query, answer)
        if self._first_token_at < math.inf:
            found["gen_ai.response.time_to_first_chunk"] = self._first_token_at - self._arrived_at
        return _known(found)


def log_connection_failure(status: int | None, cause: str) -> None:
    """For a refusal or a drop outside any request's handler. `cause` holds no user's text."""
    fields = {"status": status, "failure": "validation" if status else "dropped", "cause": cause}
    log.info("request", extra={"fields": _known(fields)})


def current_request_context() -> RequestContext:
    """Outside a request, one that is never reported."""
    return _current.get(None) or RequestContext()


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
