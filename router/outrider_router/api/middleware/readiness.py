"""Serves the probes, and holds other requests back, until the model has loaded."""

import asyncio
from contextlib import suppress

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router.api.error_responses import error_response
from outrider_router.errors import UnavailableError
from outrider_router.telemetry import metrics
from outrider_runtime.config import ServerConfig
from outrider_runtime.status import StartupStatus, Status

_MAX_WAIT_SECONDS = 5  # enough for a router's restart, which clients then do not notice


def health_paths(config: ServerConfig) -> tuple[str, ...]:
    return "/health", "/ping", "/", config.aip_health_route or "/"


def unhealthy(status: Status) -> Response:
    waits_for = {"status": status.phase, "message": status.message, **status.progress}
    return JSONResponse({"error": "unhealthy", "error_type": "healthcheck", **waits_for}, 503)


class ReadinessMiddleware:
    """Answers probes while the model loads, and passes requests to the application after `open`."""

    def __init__(self, status: StartupStatus, config: ServerConfig) -> None:
        self._health_paths = health_paths(config)
        self._status = status
        self._app: ASGIApp | None = None
        self._reason = "the model is still loading"
        self._decided = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self._app is not None

    def open(self, app: ASGIApp) -> None:
        self._app = app
        self._decided.set()

    def close(self, reason: str) -> None:
        """No application will come. One that has come stays."""
        self._reason = reason
        self._decided.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app or await self._startup_response(scope))(scope, receive, send)

    async def _startup_response(self, scope: Scope) -> ASGIApp:
        path, is_probe = scope["path"], scope["method"] in ("GET", "HEAD")
        if is_probe and path == "/live":
            return Response()
        if is_probe and path in self._health_paths:
            return unhealthy(Status("draining") if self._decided.is_set() else self._status.get())
        if is_probe and path == "/metrics":
            return Response(metrics.exposition((), is_ready=False), 200, None, metrics.MEDIA_TYPE)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._decided.wait(), _MAX_WAIT_SECONDS)
        return self._app or error_response(scope, UnavailableError(self._reason))
