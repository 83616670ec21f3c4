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
# The `param` and `code` by which clients know an error.
_DETAILS: dict[type[Exception], dict[str, str]] = {
    errors.RequestError: {},
    errors.PromptTooLongError: {"code": "context_length_exceeded"},
    errors.PreviousResponseNotFoundError: {
        "param": "previous_response_id",
        "code": "previous_response_not_found",
    },
}


class OpenAIErrors:
    """The format of all of OpenAI's APIs, and of vLLM's own paths."""

    def applies_to(self, scope: Scope) -> bool:
        return bool(scope["path"].startswith("/v1/") or scope["path"] in ("/score", "/classify"))

    def describe(self, failure: Failure) -> ErrorReply:
        status, kind = failure.look_up(_CODES)
        detail = {"message": failure.message, "type": kind, "param": failure.field, "code": None}
        detail |= failure.look_up(_DETAILS)
        body = {"error": detail, "error_type": failure.look_up(TGI_ERROR_TYPES)}
        return ErrorReply(failure.status or status, body)
