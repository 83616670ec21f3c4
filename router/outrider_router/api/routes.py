"""The routes that run the model or its tokenizer."""

import os
from typing import Annotated

import fastapi
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.openai.chat import chat_job, prepare_chat
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import CompletionBody, completion_job
from outrider_router.api.platforms import Invocation, VertexBody, predict
from outrider_router.api.response_schemas import (
    ChatCompletion,
    ChatTokens,
    Completion,
    Generated,
    Predictions,
    TokenSpan,
    answers,
)
from outrider_router.api.responses import Reply, attended, json_response
from outrider_router.api.tgi.generate import GenerateBody, RootBody
from outrider_router.api.tgi.tokenize import TokenLists
from outrider_router.inputs.generate_request import TemplatedPrompt


def model_routes(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)
    token_lists = TokenLists(app_state)

    @routes.post("/", tags=["TGI"], responses=answers(list[Generated], streams=True))
    async def generate_or_stream(body: RootBody) -> Response:
        """A stream, or a list of one answer. `return_full_text` defaults to true here."""
        return Reply(app_state, await body.to_job(app_state, stream=body.stream, as_root=True))

    @routes.post("/generate", tags=["TGI"], responses=answers(Generated))
    async def generate(body: GenerateBody) -> Response:
        return Reply(app_state, await body.to_job(app_state, stream=False))

    @routes.post(
        "/generate_stream",
        tags=["TGI"],
        responses=answers(streams=True),
        response_class=StreamingResponse,
    )
    async def generate_stream(body: GenerateBody) -> Response:
        """A server-sent event for each token."""
        return Reply(app_state, await body.to_job(app_state, stream=True))

    @routes.post("/tokenize", tags=["TGI"], responses=answers(list[TokenSpan]))
    async def tokenize(body: GenerateBody) -> Response:
        return token_lists.reply(body.inputs)

    @routes.post("/chat_tokenize", tags=["TGI"], responses=answers(ChatTokens))
    async def chat_tokenize(body: ChatBody) -> Response:
        prompt = TemplatedPrompt((await prepare_chat(body, app_state)).text)
        return token_lists.reply(prompt, body.add_special_tokens)

    @routes.post("/v1/completions", tags=["OpenAI"], responses=answers(Completion, streams=True))
    async def completions(body: CompletionBody) -> Response:
        return Reply(app_state, await completion_job(body, app_state))

    @routes.post(
        "/v1/chat/completions", tags=["OpenAI"], responses=answers(ChatCompletion, streams=True)
    )
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return Reply(app_state, await attended(request.receive, chat_job(body, app_state)))

    @routes.post(
        "/invocations",
        tags=["Platforms"],
        responses=answers(list[Generated] | ChatCompletion | Completion, streams=True),
    )
    async def sagemaker(body: Annotated[Invocation, fastapi.Body()], request: Request) -> Response:
        """As `/`, chat or completions, by the body's keys."""
        if isinstance(body, ChatBody):
            return await chat_completions(body, request)
        return await (generate_or_stream(body) if isinstance(body, RootBody) else completions(body))

    @routes.post("/vertex", tags=["Platforms"], responses=answers(Predictions))
    async def vertex(body: VertexBody, request: Request) -> Response:
        predictions = await attended(request.receive, predict(body, app_state))
        return json_response({"predictions": predictions})

    if alias := os.environ.get("AIP_PREDICT_ROUTE"):
        routes.post(alias, include_in_schema=False)(vertex)
    return routes
