"""TGI's routes that generate."""

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.openapi import documented_responses
from outrider_router.api.tgi.generate import GenerateBody, RootBody
from outrider_router.api.tgi.schemas import Generated
from outrider_router.telemetry.request_context import Handler

HANDLERS = {
    ("POST", "/"): Handler("compat_generate", "text_completion"),
    ("POST", "/generate"): Handler("generate", "text_completion"),
    ("POST", "/generate_stream"): Handler("generate_stream", "text_completion"),
}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["TGI"])

    @routes.post("/", responses=documented_responses(list[Generated], streams=True))
    async def generate_or_stream(body: RootBody) -> Response:
        """A stream, or a list of one answer. `return_full_text` defaults to true here."""
        return await body.respond(app_state, stream=body.stream, root=True)

    @routes.post("/generate", responses=documented_responses(Generated))
    async def generate(body: GenerateBody) -> Response:
        return await body.respond(app_state, stream=False)

    @routes.post(
        "/generate_stream",
        responses=documented_responses(streams=True),
        response_class=StreamingResponse,
    )
    async def generate_stream(body: GenerateBody) -> Response:
        """A server-sent event for each token."""
        return await body.respond(app_state, stream=True)

    return routes
