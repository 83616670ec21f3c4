"""The application: the model's routes, the probes, and the pages that describe the server."""

from importlib import resources
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from outrider_router.api.admin.info import ServerInfo
from outrider_router.api.admin.models import listing_routes
from outrider_router.api.admin.profiling import profiling_routes
from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import BodyReader
from outrider_router.api.error_responses import handle_failures
from outrider_router.api.middleware.authentication import OPENAPI_PATH
from outrider_router.api.middleware.readiness import HEALTH_PATHS, unhealthy
from outrider_router.api.routes import model_routes
from outrider_router.engine.client import EngineClient
from outrider_router.telemetry import metrics
from outrider_runtime import __version__
from outrider_runtime.status import Status

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


class _AppWithKey(FastAPI):
    """Its OpenAPI file names the bearer token, so that /docs has an Authorize button."""

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"api_key": []}]}


def create_app(app_state: AppState, about: ServerInfo, client: EngineClient) -> FastAPI:
    """The key and the origin are checked in front of it, in `lifetime.py`."""
    app = (_AppWithKey if app_state.config.server.api_key else FastAPI)(
        title="Outrider",
        version=__version__,
        openapi_url=OPENAPI_PATH,
        swagger_ui_oauth2_redirect_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.bodies = BodyReader(
        app_state.config.server.payload_limit, app_state.config.server.client_timeout
    )
    handle_failures(app)
    app.include_router(model_routes(app_state))
    app.include_router(profiling_routes(client.profile))
    app.include_router(_probes(app_state, client))
    app.include_router(listing_routes(app_state.model_id, client.adapters))
    app.include_router(_about_routes(about))
    return app


def _probes(app_state: AppState, client: EngineClient) -> APIRouter:
    routes = APIRouter(tags=["Server"])

    def is_ready() -> bool:
        return client.is_ready and app_state.engine.closed_because is None

    async def health() -> Response:
        """200 while requests can be served, however busy. 503 while the model loads."""
        if is_ready():
            return Response()
        return unhealthy(Status("draining" if app_state.engine.closed_because else "restarting"))

    async def live() -> Response:
        """200 from the start, and while shards restart."""
        return Response()

    for path, probe in (dict.fromkeys(HEALTH_PATHS, health) | {"/live": live}).items():
        listed = path in ("/health", "/ping", "/live")
        routes.get(path, response_class=Response, include_in_schema=listed)(probe)
        routes.head(path, include_in_schema=False)(probe)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        text = await client.exposition(is_ready())
        return PlainTextResponse(text, media_type=metrics.MEDIA_TYPE)

    return routes


def _about_routes(about: ServerInfo) -> APIRouter:
    routes = APIRouter(tags=["Server"])
    page = resources.files(__package__).joinpath("playground.html").read_text(encoding="utf-8")

    @routes.get("/info")
    async def info() -> ServerInfo:
        return about

    @routes.get("/playground", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})

    return routes
