"""Anthropic's routes."""

import secrets

from fastapi import APIRouter, Request, Response
from starlette.datastructures import Headers

from outrider_router.api.anthropic.body import MessagesBody, PromptBody
from outrider_router.api.anthropic.errors import request_id_header
from outrider_router.api.anthropic.formatter import MessageFormatter
from outrider_router.api.anthropic.messages import system_text
from outrider_router.api.anthropic.models import adapter_for, model_routes
from outrider_router.api.anthropic.schemas import AnthropicError, MessageResponse, TokenCount
from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.chat_rendering import count_prompt_tokens, render_chat, render_prompt
from outrider_router.api.generation import GenerationResponse, cancel_on_disconnect, json_response
from outrider_router.api.openapi import documented_responses
from outrider_router.telemetry.request_context import Handler, current_request_context

HANDLERS = {
    ("POST", "/v1/messages"): Handler("messages", "chat"),
    ("POST", "/v1/messages/count_tokens"): Handler("count_tokens"),
}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["Anthropic"])
    routes.include_router(model_routes(app_state))

    @routes.post(
        "/v1/messages",
        responses=documented_responses(MessageResponse, streams=True, error=AnthropicError),
    )
    async def messages(body: MessagesBody, request: Request) -> Response:
        creating = _create_message(app_state.defaults.fill(body), request.headers, app_state)
        return await cancel_on_disconnect(request.receive, creating)

    @routes.post(
        "/v1/messages/count_tokens",
        responses=documented_responses(TokenCount, error=AnthropicError),
    )
    async def count_message_tokens(body: PromptBody, request: Request) -> Response:
        count = await cancel_on_disconnect(request.receive, _count_tokens(body, app_state))
        return json_response({"input_tokens": count}, request_id_header())

    return routes


async def _count_tokens(body: PromptBody, app_state: AppState) -> int:
    adapter_for(body.model, app_state)  # refuses an unknown one
    return await count_prompt_tokens(await render_prompt(body.to_chat, app_state), app_state)


async def _create_message(body: MessagesBody, headers: Headers, app_state: AppState) -> Response:
    message_id, base = f"msg_{secrets.token_hex(16)}", body.to_request(app_state)
    current_request_context().note_response(message_id)
    model = app_state.engine.client.adapters.name_for(base.model, base.adapter_id)
    has_system = bool(system_text(body.system))
    rendered = await render_chat(body.to_chat, base, app_state, has_instructions=has_system)
    by_default = "fine-grained-tool-streaming" in ",".join(headers.getlist("anthropic-beta"))
    eager_tools = {tool.name for tool in body.tools if tool.is_eager(by_default)}
    formatter = MessageFormatter(body, message_id, model or app_state.model_id, eager_tools)
    return GenerationResponse(app_state, rendered.request, formatter, stream=body.stream)
