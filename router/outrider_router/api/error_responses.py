"""Errors, as each dialect reports them."""

from http import HTTPStatus
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from outrider_router import errors
from outrider_router.telemetry.redaction import redact, redact_path
from outrider_router.telemetry.request_context import current_request_context


class _ErrorCodes(NamedTuple):
    tgi_status: int
    tgi_type: str
    openai_status: int
    openai_type: str


_CODES: dict[type[Exception], _ErrorCodes] = {
    errors.InvalidRequestError: _ErrorCodes(422, "validation", 400, "invalid_request_error"),
    errors.TemplateError: _ErrorCodes(422, "template_error", 400, "invalid_request_error"),
    errors.ToolError: _ErrorCodes(422, "tool_error", 400, "invalid_request_error"),
    errors.BatchSizeError: _ErrorCodes(422, "batch size exceeded", 400, "invalid_request_error"),
    errors.UnauthorizedError: _ErrorCodes(401, "unauthorized", 401, "authentication_error"),
    errors.ForbiddenError: _ErrorCodes(403, "forbidden", 403, "permission_error"),
    errors.NotFoundError: _ErrorCodes(422, "validation", 404, "not_found_error"),
    errors.OverloadedError: _ErrorCodes(429, "overloaded", 429, "rate_limit_error"),
    errors.GenerationError: _ErrorCodes(424, "generation", 500, "server_error"),
    errors.EngineError: _ErrorCodes(424, "generation", 500, "server_error"),
    errors.UnavailableError: _ErrorCodes(503, "incomplete_generation", 503, "server_error"),
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


def describe_error(path: str, error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body, in the dialect of the route at `path`."""
    kind = _CODES.get(type(error), _CODES[errors.InvalidRequestError])
    message, field = str(error), None
    if isinstance(error, HTTPException):
        kind = kind._replace(tgi_status=error.status_code, openai_status=error.status_code)
        message = error.detail
    elif isinstance(error, RequestValidationError):
        field, problem = _first_problem(error)
        message = f"{field or 'body'}: {problem}"

    if not path.startswith("/v1/"):
        return kind.tgi_status, {"error": message, "error_type": kind.tgi_type}
    detail = {"message": message, "type": kind.openai_type, "param": field, "code": None}
    # TGI's own client picks its exception by `error_type`, on these routes too.
    return kind.openai_status, {"error": detail, "error_type": kind.tgi_type}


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


def error_event(path: str, error: Exception) -> dict[str, Any]:
    """The end of a stream that has begun."""
    current_request_context().note_failure(error, _cause(error))
    return describe_error(path, error)[1]


def error_response(path: str, error: Exception) -> JSONResponse:
    current_request_context().note_failure(error, _cause(error))
    status, body = describe_error(path, error)
    return JSONResponse(body, status, getattr(error, "headers", None) or _HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return error_response(request.scope["path"], error)

    for kind in (errors.RequestError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, respond)
