"""/v1/models in Anthropic's form."""

from typing import Any

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope

from outrider_router.api.anthropic.errors import is_anthropic_client, request_id_header
from outrider_router.api.app_state import AppState
from outrider_router.api.generation import json_response


class _AnthropicRoute(APIRoute):
    """Leaves other clients to a later route with the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if is_anthropic_client(scope) else (Match.NONE, {})


def model_routes(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=_AnthropicRoute, include_in_schema=False)
    engine = app_state.engine

    def card(adapter: str | None) -> dict[str, Any]:
        return {
            "type": "model",
            "id": adapter or app_state.model_id,
            "display_name": adapter or app_state.model_id,
            "created_at": "1970-01-01T00:00:00Z",  # Anthropic's value for an unknown date
            "lifecycle": "active",
            "max_input_tokens": engine.limits.max_input_tokens,
            "max_tokens": engine.limits.max_total_tokens - 1,
        }

    @routes.get("/v1/models")
    async def models() -> Response:
        cards = [card(name) for name in (None, *engine.client.adapters.names)]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return json_response({"data": cards, **page}, request_id_header())

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(card(adapter_for(name, app_state)), request_id_header())

    return routes


def adapter_for(model: str | None, app_state: AppState) -> str | None:
    """None is the base model. Claude Code asks for several of Anthropic's, and each means that."""
    adapters = app_state.engine.client.adapters
    if model is not None and model.startswith("claude-") and model not in adapters.names:
        return None
    return adapters.name_for(model)
