"""SageMaker's /invocations and Vertex AI's prediction route."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.generation import cancel_on_disconnect, json_response
from outrider_router.api.openai.chat import create_chat_completion
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.completions import create_completion
from outrider_router.api.openai.schemas import ChatCompletion, Completion
from outrider_router.api.openapi import documented_responses
from outrider_router.api.platforms.bodies import Invocation, Predictions, VertexBody
from outrider_router.api.tgi.generate import GenerateBody, Parameters, RootBody
from outrider_router.api.tgi.schemas import Generated
from outrider_router.telemetry.request_context import Handler
from outrider_runtime.tasks import all_of

HANDLERS = {
    ("POST", "/invocations"): Handler("sagemaker_compatibility", "text_completion"),
    ("POST", "/vertex"): Handler("vertex_compatibility", "text_completion", is_batch=True),
}


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute, tags=["Platforms"])
    any_response = list[Generated] | ChatCompletion | Completion

    @routes.post("/invocations", responses=documented_responses(any_response, streams=True))
    async def sagemaker(body: Annotated[Invocation, Body()], request: Request) -> Response:
        """As `/`, chat or completions, by the body's keys."""
        if isinstance(body, ChatBody):
            chatting = create_chat_completion(body, app_state)
            return await cancel_on_disconnect(request.receive, chatting)
        if isinstance(body, RootBody):
            return await body.respond(app_state, stream=body.stream, root=True)
        return await create_completion(body, app_state)

    @routes.post("/vertex", responses=documented_responses(Predictions))
    async def vertex(body: VertexBody, request: Request) -> Response:
        predictions = await cancel_on_disconnect(request.receive, _predict_all(body, app_state))
        return json_response({"predictions": predictions})

    if alias := app_state.config.server.aip_predict_route:
        routes.post(alias, include_in_schema=False)(vertex)
    return routes


async def _predict_all(body: VertexBody, app_state: AppState) -> list[str]:
    at_most("instances", len(body.instances), app_state.config.request.max_client_batch_size)
    return await all_of(_predict(instance, app_state) for instance in body.instances)


async def _predict(instance: GenerateBody | ChatBody, app_state: AppState) -> str:
    if isinstance(instance, ChatBody):
        request = (await app_state.defaults.fill(instance).render(app_state)).request
    else:  # TGI always samples here, and keeps only the first two
        given = instance.parameters
        kept = Parameters(
            do_sample=True,
            max_new_tokens=given.max_new_tokens,
            seed=given.seed,
            adapter_id=given.adapter_id,
        )
        request = kept.to_request(instance.inputs, app_state, stream=False)
        request = replace(request, cache_salt=instance.cache_salt)
    return (await app_state.engine.complete(request)).outputs[0].text
