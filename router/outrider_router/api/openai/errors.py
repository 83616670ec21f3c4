"""Errors in OpenAI's format."""

from starlette.types import Scope

from outrider_router import errors
from outrider_router.api.error_responses import TGI_ERROR_TYPES, ErrorReply, Failure

_CODES: dict[type[Exception], tuple[int, str]] = {
    errors.RequestError: (400, "invalid_request_error"),
    errors.UnauthorizedError: (401, "authentication_error"),
    errors.ForbiddenError: (403, "permission_error"),
    errors.NotFoundError: (404, "not_found_error"),
    errors.OverloadedError: (429, "rate_limit_error"),
    errors.GenerationError: (500, "server_error"),
    errors.UnavailableError: (503, "server_error"),
}


class OpenAIErrors:
    """The format of all of OpenAI's APIs."""

    def applies_to(self, scope: Scope) -> bool:
        return bool(scope["path"].startswith("/v1/"))

    def describe(self, failure: Failure) -> ErrorReply:
        status, kind = failure.look_up(_CODES)
        is_too_long = isinstance(failure.error, errors.PromptTooLongError)
        code = "context_length_exceeded" if is_too_long else None
        detail = {"message": failure.message, "type": kind, "param": failure.field, "code": code}
        body = {"error": detail, "error_type": failure.look_up(TGI_ERROR_TYPES)}
        return ErrorReply(failure.status or status, body)
