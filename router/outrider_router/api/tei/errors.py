"""Errors in TEI's format."""

from starlette.types import Scope

from outrider_router import errors
from outrider_router.api.error_responses import ErrorReply, Failure

_CODES: dict[type[Exception], tuple[int, str]] = {
    errors.RequestError: (422, "Validation"),
    errors.PromptTooLongError: (413, "Validation"),
    errors.BatchSizeError: (413, "Validation"),
    errors.UnauthorizedError: (401, "Unauthorized"),
    errors.ForbiddenError: (403, "Forbidden"),
    errors.OverloadedError: (429, "Overloaded"),
    errors.GenerationError: (424, "Backend"),
    errors.UnavailableError: (503, "Unhealthy"),
}


class TeiErrors:
    """The format of TEI's own paths. `/` keeps TGI's, which has the same keys."""

    def applies_to(self, scope: Scope) -> bool:
        return scope["path"] in ("/embed", "/similarity", "/rerank", "/predict")

    def describe(self, failure: Failure) -> ErrorReply:
        status, kind = failure.look_up(_CODES)
        return ErrorReply(failure.status or status, {"error": failure.message, "error_type": kind})
