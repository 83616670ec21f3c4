"""Errors in TGI's format."""

from starlette.types import Scope

from outrider_router import errors
from outrider_router.api.error_responses import TGI_ERROR_TYPES, ErrorReply, Failure

_STATUSES: dict[type[Exception], int] = {
    errors.RequestError: 422,
    errors.AudioError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.OverloadedError: 429,
    errors.GenerationError: 424,
    errors.UnavailableError: 503,
}


class TgiErrors:
    """The format of every path that no other dialect claims."""

    def applies_to(self, scope: Scope) -> bool:
        return True

    def describe(self, failure: Failure) -> ErrorReply:
        body = {"error": failure.message, "error_type": failure.look_up(TGI_ERROR_TYPES)}
        return ErrorReply(failure.status or failure.look_up(_STATUSES), body)
