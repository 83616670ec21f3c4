"""The application: the model's routes behind their key, and the open ones that describe it."""

import secrets
from importlib import resources

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider_router import __version__
from outrider_router.api.failures import failure_response, handle_failures
from outrider_router.api.gate import HEALTH_PATHS, unhealthy
from outrider_router.api.info import ServerInfo
from outrider_router.api.models import listing_routes
from outrider_router.api.profiling import profiling_routes
from outrider_router.api.reading import BodyReader
from outrider_router.api.routes import model_routes
from outrider_router.api.served import Served
from outrider_router.backend import Backend
from outrider_router.errors import UnauthorizedError
from outrider_router.telemetry import metrics

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_app(served: Served, about: ServerInfo, backend: Backend) -> FastAPI:
    app = FastAPI(
        title="Outrider",
        version=__version__,
        openapi_url="/api-doc/openapi.json",
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.bodies = BodyReader(served.settings.payload_limit, served.settings.client_timeout)
    handle_failures(app)
    app.include_router(model_routes(served))
    app.include_router(profiling_routes(backend.profile))
    app.include_router(_probes(served, backend))
    app.include_router(listing_routes(served.model_id, backend.adapters))
    app.include_router(_open_routes(about))
    if served.settings.api_key:
        app.add_middleware(_RequireKey, key=served.settings.api_key)
    return app


class _RequireKey:
    """On every POST, before its body is read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope.get("method") == "POST":
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (secrets.compare_digest(key, self._key) and scheme.lower() == b"bearer"):
                error = UnauthorizedError("send the server's key as Authorization: Bearer <key>")
                answer = failure_response(scope["path"], error)
        await answer(scope, receive, send)


def _probes(served: Served, backend: Backend) -> APIRouter:
    routes = APIRouter(tags=["Server"])

    def is_ready() -> bool:
        return backend.is_ready and served.generator.closed_because is None

    async def health() -> Response:
        """200 while requests can be served, however busy. 503 while the model loads."""
        return Response() if is_ready() else unhealthy()

    async def live() -> Response:
        """200 from the start, and while shards restart."""
        return Response()

    for path, probe in (dict.fromkeys(HEALTH_PATHS, health) | {"/live": live}).items():
        listed = path in ("/health", "/ping", "/live")
        routes.get(path, response_class=Response, include_in_schema=listed)(probe)
        routes.head(path, include_in_schema=False)(probe)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        text = await backend.exposition(is_ready())
        return PlainTextResponse(text, media_type=metrics.MEDIA_TYPE)

    return routes


def _open_routes(about: ServerInfo) -> APIRouter:
    routes = APIRouter(tags=["Server"])
    page = resources.files(__package__).joinpath("playground.html").read_text(encoding="utf-8")

    @routes.get("/info")
    async def info() -> ServerInfo:
        return about

    @routes.get("/playground", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})

    return routes
