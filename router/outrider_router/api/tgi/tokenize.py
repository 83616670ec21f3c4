"""TGI's /tokenize, which every model serves."""

from fastapi import APIRouter, Response

from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.openapi import documented_responses
from outrider_router.api.tgi.generate import GenerateBody
from outrider_router.api.tokenize_response import TokenizeResponse, TokenSpan
from outrider_router.telemetry.request_context import Handler

HANDLERS = {("POST", "/tokenize"): Handler("tokenize")}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["TGI"])

    @routes.post("/tokenize", responses=documented_responses(list[TokenSpan]))
    async def tokenize(body: GenerateBody) -> Response:
        return TokenizeResponse(app_state, body.inputs, add_special=None)

    return routes
