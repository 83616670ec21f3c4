"""Errors in Cohere's format."""

from pydantic import BaseModel, Field
from starlette.types import Scope

from outrider_router import errors
from outrider_router.api.error_responses import ErrorReply, Failure
from outrider_router.telemetry.request_context import current_request_context

_STATUSES: dict[type[Exception], int] = {
    errors.RequestError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.OverloadedError: 429,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
}


class CohereError(BaseModel):
    """The body of an error."""

    id: str
    message: str
    detail: str = Field(description="The message again, where Jina's clients look for it.")


class CohereErrors:
    """The format of /v1/rerank and /v2/rerank."""

    def applies_to(self, scope: Scope) -> bool:
        return scope["path"] in ("/v1/rerank", "/v2/rerank")

    def describe(self, failure: Failure) -> ErrorReply:
        request_id, message = current_request_context().request_id, failure.message
        body = {"id": request_id, "message": message, "detail": message}
        return ErrorReply(failure.status or failure.look_up(_STATUSES), body)
