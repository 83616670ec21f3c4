"""Errors in Anthropic's format."""

from typing import Any

from starlette.types import Scope

from outrider_router import errors
from outrider_router.api.error_responses import ErrorReply, Failure
from outrider_router.telemetry.request_context import current_request_context

_STATUSES: dict[type[Exception], int] = {
    errors.RequestError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
    errors.OverloadedError: 529,
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",  # clients retry this type, also when it ends a stream
    529: "overloaded_error",
}


def is_anthropic_client(scope: Scope) -> bool:
    """For /v1/models, which OpenAI's API has too."""
    return b"anthropic-version" in dict(scope["headers"])


def request_id_header() -> dict[str, str]:
    """`x-request-id`, under the name that Anthropic's SDKs read."""
    return {"request-id": current_request_context().request_id}


class AnthropicErrors:
    """The format of /v1/messages, and of /v1/models to Anthropic's clients."""

    def applies_to(self, scope: Scope) -> bool:
        path = f"{scope['path']}/"
        is_listing = path.startswith("/v1/models/") and is_anthropic_client(scope)
        return is_listing or path.startswith("/v1/messages/")

    def describe(self, failure: Failure) -> ErrorReply:
        status = failure.status or failure.look_up(_STATUSES)
        detail: dict[str, Any] = {
            "type": _TYPES.get(status, "invalid_request_error"),
            "message": _message(failure),
        }
        if failure.field == "thread":  # on this code the SDK's tool runner goes on without one
            detail["details"] = {"error_code": "thread_unsupported_request"}
        headers = request_id_header()
        body = {"type": "error", "error": detail, "request_id": headers["request-id"]}
        return ErrorReply(status, body, headers | ({"retry-after": "1"} if status == 529 else {}))


def _message(failure: Failure) -> str:
    """Claude Code compacts a conversation when it reads Anthropic's words for a long prompt."""
    if not isinstance(error := failure.error, errors.PromptTooLongError):
        return failure.message
    if error.token_count is None:
        return f"prompt is too long: {failure.message}"
    return f"prompt is too long: {error.token_count} tokens > {error.max_tokens} maximum"
