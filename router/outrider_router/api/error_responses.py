"""Turns an exception into a response, in the error format of the request's dialect."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Scope

from outrider_router import errors
from outrider_router.telemetry.redaction import redact, redact_path
from outrider_router.telemetry.request_context import current_request_context

# What TGI calls each error. Its client picks an exception by this, on OpenAI's routes too.
TGI_ERROR_TYPES: dict[type[Exception], str] = {
    errors.RequestError: "validation",
    errors.TemplateError: "template_error",
    errors.ToolError: "tool_error",
    errors.BatchSizeError: "batch size exceeded",
    errors.UnauthorizedError: "unauthorized",
    errors.ForbiddenError: "forbidden",
    errors.OverloadedError: "overloaded",
    errors.GenerationError: "generation",
    errors.UnavailableError: "incomplete_generation",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}

_Entry = TypeVar("_Entry")


class Failure(NamedTuple):
    """Why a request has failed, in no dialect's terms."""

    error: Exception
    message: str
    field: str | None = None  # the path in the body of the field at fault
    status: int | None = None  # set if HTTP itself decides it, as with 404 and 413

    def look_up(self, table: Mapping[type[Exception], _Entry]) -> _Entry:
        """The entry of the error's nearest class, or else that of `RequestError`."""
        return next(
            table[k] for k in (*type(self.error).__mro__, errors.RequestError) if k in table
        )


class ErrorReply(NamedTuple):
    """A failure as one dialect reports it."""

    status: int
    body: dict[str, Any]
    headers: Mapping[str, str] = {}


class ErrorFormat(Protocol):
    """A dialect's errors. `ErrorFormatMiddleware` picks one for each request."""

    def applies_to(self, scope: Scope) -> bool:
        """Asked before the request is routed, so also of paths that have no route."""

    def describe(self, failure: Failure) -> ErrorReply: ...


def report_error(scope: Scope, error: Exception) -> ErrorReply:
    """Notes the error for the log and the span, and describes it for the client."""
    current_request_context().note_failure(error, _cause(error))
    error_format: ErrorFormat = scope["error_format"]
    if isinstance(error, HTTPException):
        return error_format.describe(Failure(error, error.detail, status=error.status_code))
    if isinstance(error, RequestValidationError):
        field, problem = _first_problem(error)
        return error_format.describe(Failure(error, f"{field or 'body'}: {problem}", field))
    return error_format.describe(Failure(error, str(error)))


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    status, body, headers = report_error(scope, error)
    usual = getattr(error, "headers", None) or _HEADERS.get(status, {})
    return JSONResponse(body, status, {**usual, **headers})


def add_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return error_response(request.scope, error)

    for kind in (errors.RequestError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, respond)


def _first_problem(error: RequestValidationError) -> tuple[str | None, str]:
    """The field's path, and what is wrong with it."""
    first = error.errors()[0]
    steps = (str(step) for step in first["loc"])
    field = ".".join(step for step in steps if not step.startswith("<")) or None  # union tags
    return field, first["msg"].removeprefix("Value error, ")


def _cause(error: Exception) -> str:
    """For the log and the span. What the client is told may quote its request; this does not."""
    if isinstance(error, errors.EngineError):
        return str(error)
    if isinstance(error, RequestValidationError):
        field, problem = _first_problem(error)
        code = error.errors()[0]["type"]  # pydantic's, such as "missing" or "int_type"
        path = redact_path(field) if field else "body"
        return f"{path}: {redact(problem) if code == 'value_error' else code}"
    if isinstance(error, HTTPException):
        phrase = HTTPStatus(error.status_code).phrase  # all that Starlette's 404 and 405 say
        return phrase if error.detail == phrase else redact(error.detail)
    return redact(str(error))
