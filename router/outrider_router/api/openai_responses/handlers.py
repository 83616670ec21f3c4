"""What each route of the Responses API does."""

import time
from typing import Any, Literal

import msgspec
from fastapi import Response

from outrider_router.api.app_state import AppState
from outrider_router.api.generation import GenerationResponse, json_response
from outrider_router.api.openai_responses.conversation import Conversation
from outrider_router.api.openai_responses.formatter import ResponsesFormatter
from outrider_router.api.openai_responses.ids import new_id
from outrider_router.api.openai_responses.prepared_chat import PreparedChat, count_tokens
from outrider_router.api.openai_responses.request.body import ResponsesBody
from outrider_router.errors import InvalidRequestError, NotFoundError
from outrider_router.inputs.thread_pool import body_bytes
from outrider_router.telemetry.request_context import current_request_context


async def create_response(body: ResponsesBody, app_state: AppState) -> Response:
    body, response_id = app_state.defaults.fill(body), new_id("response")
    model = app_state.engine.client.adapters.name_for(body.model, body.adapter_id)
    conversation = await _load_conversation(body, app_state)
    current_request_context().note_response(response_id, previous_id=body.previous_response_id)
    base = body.to_request(app_state, conversation.cache_salt)
    prepared = await PreparedChat.of(body, conversation, app_state)
    request = await prepared.render(base, app_state)
    head = {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model or app_state.model_id,
        **body.echoed(),
    }
    formatter = ResponsesFormatter(head, body, conversation, prepared.toolset, app_state)
    return GenerationResponse(app_state, request, formatter, stream=body.stream)


async def count_input_tokens(body: ResponsesBody, app_state: AppState) -> Response:
    app_state.engine.client.adapters.name_for(body.model, body.adapter_id)
    prepared = await PreparedChat.of(body, await _load_conversation(body, app_state), app_state)
    count = await count_tokens(prepared.chat, app_state)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


async def retrieve_response(response_id: str, stream: bool, app_state: AppState) -> Response:
    if stream:
        raise InvalidRequestError("stream: is not supported; a stored response is sent whole")
    if (body := await app_state.responses.get(response_id)) is None:
        raise _not_found(response_id)
    return Response(body, media_type="application/json")


async def delete_response(response_id: str, app_state: AppState) -> Response:
    if not await app_state.responses.delete(response_id):
        raise _not_found(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


async def list_input_items(
    response_id: str,
    after: str | None,
    limit: int,
    order: Literal["asc", "desc"],
    app_state: AppState,
) -> Response:
    """All that the model was given, earlier turns included."""

    def page(bodies: list[bytes]) -> Response:
        ordered = bodies if order == "asc" else reversed(bodies)
        items: list[dict[str, Any]] = [msgspec.json.decode(body) for body in ordered]
        ids = [item["id"] for item in items]
        if after is not None and after not in ids:
            raise NotFoundError("after: this response has no input item with that id")
        start = 0 if after is None else ids.index(after) + 1
        shown = ids[start : start + limit] or [""]
        ends = {"first_id": shown[0], "last_id": shown[-1], "has_more": start + limit < len(ids)}
        return json_response({"object": "list", "data": items[start : start + limit], **ends})

    with app_state.engine.count_request():
        if (found := await app_state.responses.conversation(response_id)) is None:
            raise _not_found(response_id)
        size_bytes = sum(map(len, found.input))
        return await app_state.engine.run_in_thread(lambda: page(found.input), size_bytes)


async def _load_conversation(body: ResponsesBody, app_state: AppState) -> Conversation:
    with app_state.engine.count_request():
        conversation = await Conversation.load(body, app_state)
    # A small body may continue a long conversation, whose work must not delay small requests.
    body_bytes.set(body_bytes.get() + conversation.size_bytes)
    return conversation


def _not_found(response_id: str) -> NotFoundError:
    return NotFoundError(f"Response with id '{response_id[:256]}' not found.")
