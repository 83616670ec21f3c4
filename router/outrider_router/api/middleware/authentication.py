"""The API key, which every route needs unless it is listed here."""

import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router.api.error_responses import failure_response
from outrider_router.api.middleware.readiness import HEALTH_PATHS
from outrider_router.errors import UnauthorizedError

OPENAPI_PATH = "/api-doc/openapi.json"
_PUBLIC_PATHS = frozenset(
    (*HEALTH_PATHS, "/live", "/metrics", "/playground", "/docs", OPENAPI_PATH)
)


def is_public(scope: Scope) -> bool:
    """Whether the request is for a probe, the metrics or a static page."""
    return scope["method"] in ("GET", "HEAD") and scope["path"] in _PUBLIC_PATHS


class ApiKeyMiddleware:
    """Answers 401 before a request is routed or its body is read, and while the model loads."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()  # a secret made from a file often ends in a newline

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if not is_public(scope) and (problem := self._find_problem(scope)):
            error = UnauthorizedError(f"{problem}; send it as Authorization: Bearer <key>")
            answer = failure_response(scope["path"], error)
        await answer(scope, receive, send)

    def _find_problem(self, scope: Scope) -> str | None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not (key := key.strip()):
            return "the API key is missing"
        return None if secrets.compare_digest(key, self._key) else "the API key is wrong"
