"""The probes, the metrics, and the pages that describe the server."""

from importlib import resources

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from outrider_router.api.admin.info import ServerInfo
from outrider_router.api.admin.models import listing_routes
from outrider_router.api.admin.profiling import profiling_routes
from outrider_router.api.app_state import AppState
from outrider_router.api.middleware.readiness import health_paths, unhealthy
from outrider_router.telemetry import metrics
from outrider_router.telemetry.request_context import Handler
from outrider_runtime.status import Status

HANDLERS = {("GET", "/health"): Handler("health")}

_PLAYGROUND_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; media-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def create_router(app_state: AppState, about: ServerInfo) -> APIRouter:
    client = app_state.engine.client
    routes = APIRouter(tags=["Server"])
    routes.include_router(profiling_routes(client.profile))
    routes.include_router(listing_routes(app_state.model_id, client.adapters))

    def is_ready() -> bool:
        return client.is_ready and app_state.engine.shutdown_reason is None

    async def health() -> Response:
        """200 while requests can be served, however busy. 503 while the model loads."""
        if is_ready():
            return Response()
        return unhealthy(Status("draining" if app_state.engine.shutdown_reason else "restarting"))

    async def live() -> Response:
        """200 from the start, and while shards restart."""
        return Response()

    probes = dict.fromkeys(health_paths(app_state.config.server), health) | {"/live": live}
    for path, probe in probes.items():
        listed = path in ("/health", "/ping", "/live")
        routes.get(path, response_class=Response, include_in_schema=listed)(probe)
        routes.head(path, include_in_schema=False)(probe)

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        text = await client.exposition(is_ready())
        return PlainTextResponse(text, media_type=metrics.MEDIA_TYPE)

    files = resources.files(__package__)
    script = (files / "playground_tasks.js").read_text("utf-8")
    page = (files / "playground.html").read_text("utf-8")
    page = page.replace("/* playground_tasks.js */", script)

    @routes.get("/info")
    async def info() -> ServerInfo:
        return about

    @routes.get("/playground", include_in_schema=False)
    async def playground() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": _PLAYGROUND_POLICY})

    return routes
