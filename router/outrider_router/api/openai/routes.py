"""OpenAI's routes, and TGI's /chat_tokenize, which takes OpenAI's chat body."""

from fastapi import APIRouter, Request, Response

from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.chat_rendering import render_prompt
from outrider_router.api.generation import cancel_on_disconnect
from outrider_router.api.openai.chat import create_chat_completion
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import CompletionBody, create_completion
from outrider_router.api.openai.schemas import ChatCompletion, ChatTokens, Completion
from outrider_router.api.openapi import documented_responses
from outrider_router.api.tokenize_response import TokenizeResponse
from outrider_router.telemetry.request_context import Handler

HANDLERS = {
    ("POST", "/chat_tokenize"): Handler("get_chat_tokenize"),
    ("POST", "/v1/completions"): Handler("completions", "text_completion"),
    ("POST", "/v1/chat/completions"): Handler("chat_completions", "chat"),
}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/chat_tokenize", tags=["TGI"], responses=documented_responses(ChatTokens))
    async def chat_tokenize(body: ChatBody) -> Response:
        prompt = await render_prompt(body.to_chat, app_state)
        return TokenizeResponse(app_state, prompt, body.add_special_tokens)

    @routes.post(
        "/v1/completions", tags=["OpenAI"], responses=documented_responses(Completion, streams=True)
    )
    async def completions(body: CompletionBody) -> Response:
        return await create_completion(body, app_state)

    @routes.post(
        "/v1/chat/completions",
        tags=["OpenAI"],
        responses=documented_responses(ChatCompletion, streams=True),
    )
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await cancel_on_disconnect(request.receive, create_chat_completion(body, app_state))

    return routes
