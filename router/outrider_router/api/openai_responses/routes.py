"""The routes of the Responses API, and their responses as the OpenAPI file shows them."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from outrider_router.api.app_state import AppState
from outrider_router.api.body_reader import JsonRoute
from outrider_router.api.generation import cancel_on_disconnect
from outrider_router.api.openai_responses import handlers
from outrider_router.api.openai_responses.request.body import ResponsesBody
from outrider_router.api.openapi import documented_responses
from outrider_router.errors import InvalidRequestError
from outrider_router.telemetry.request_context import Handler

HANDLERS = {
    ("POST", "/v1/responses"): Handler("responses", "chat"),
    ("POST", "/v1/responses/input_tokens"): Handler("responses_input_tokens"),
}


class ResponseObject(BaseModel):
    """A response. It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete", "failed"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None


class DeletedResponse(BaseModel):
    """The answer to a deletion."""

    id: str
    object: Literal["response.deleted"]
    deleted: bool


class InputItemList(BaseModel):
    """One page of a response's input."""

    object: Literal["list"]
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


class InputTokenCount(BaseModel):
    """The length of a request's prompt."""

    object: Literal["response.input_tokens"]
    input_tokens: int


def create_router(app_state: AppState) -> APIRouter:
    routes = APIRouter(tags=["OpenAI Responses"])
    posts = APIRouter(route_class=JsonRoute)

    @posts.post("/v1/responses", responses=documented_responses(ResponseObject, streams=True))
    async def create_response(body: ResponsesBody, request: Request) -> Response:
        work = handlers.create_response(body, app_state)
        return await cancel_on_disconnect(request.receive, work)

    @posts.post("/v1/responses/input_tokens", responses=documented_responses(InputTokenCount))
    async def count_input_tokens(body: ResponsesBody, request: Request) -> Response:
        work = handlers.count_input_tokens(body, app_state)
        return await cancel_on_disconnect(request.receive, work)

    routes.include_router(posts)

    @routes.get("/v1/responses/{response_id}", responses=documented_responses(ResponseObject))
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        return await handlers.retrieve_response(response_id, stream, app_state)

    @routes.delete("/v1/responses/{response_id}", responses=documented_responses(DeletedResponse))
    async def delete_response(response_id: str) -> Response:
        return await handlers.delete_response(response_id, app_state)

    @routes.get(
        "/v1/responses/{response_id}/input_items", responses=documented_responses(InputItemList)
    )
    async def list_input_items(
        response_id: str,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        return await handlers.list_input_items(response_id, after, limit, order, app_state)

    @routes.post("/v1/responses/compact", include_in_schema=False)
    async def compact_response() -> Response:
        raise InvalidRequestError("compact is not supported; use truncation")

    @routes.post("/v1/responses/{response_id}/cancel", include_in_schema=False)
    async def cancel_response() -> Response:
        raise InvalidRequestError("cancel is not supported; close the request's connection")

    return routes
