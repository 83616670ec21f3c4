"""The API key, which every route needs unless it is listed here."""

import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router.api.error_responses import error_response
from outrider_router.api.middleware.readiness import health_paths
from outrider_router.errors import UnauthorizedError
from outrider_runtime.config import ServerConfig

OPENAPI_PATH = "/api-doc/openapi.json"
_PUBLIC_PATHS = ("/live", "/metrics", "/playground", "/docs", OPENAPI_PATH)


def is_public(scope: Scope, config: ServerConfig) -> bool:
    """Whether the request is for a probe, the metrics or a static page."""
    is_get = scope["method"] in ("GET", "HEAD")
    return is_get and scope["path"] in (*health_paths(config), *_PUBLIC_PATHS)


class ApiKeyMiddleware:
    """Answers 401 before a request is routed or its body is read, and while the model loads."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._config = app, config
        # A secret made from a file often ends in a newline.
        self._key = (config.api_key or "").strip().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = self._app
        if not is_public(scope, self._config) and (problem := self._find_problem(scope)):
            error = UnauthorizedError(f"{problem}; send it as Authorization: Bearer <key>")
            responder = error_response(scope, error)
        await responder(scope, receive, send)

    def _find_problem(self, scope: Scope) -> str | None:
        """Anthropic's clients may send both headers, with a placeholder in one."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        if not (keys := [key.strip() for key in given if key.strip()]):
            return "the API key is missing"
        is_right = any(secrets.compare_digest(key, self._key) for key in keys)
        return None if is_right else "the API key is wrong"
