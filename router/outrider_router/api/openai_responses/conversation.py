"""A request's whole conversation: the stored history and the new input, as a list of items."""

from dataclasses import dataclass
from typing import Self

import msgspec

from outrider_router.api.app_state import AppState
from outrider_router.api.openai_responses.ids import new_id
from outrider_router.api.openai_responses.request.body import MAX_ITEMS, ResponsesBody
from outrider_router.api.openai_responses.request.input_items import (
    InputItem,
    Item,
    ItemReference,
    ReasoningItem,
)
from outrider_router.errors import InvalidRequestError, NotFoundError, PreviousResponseNotFoundError
from outrider_router.response_store.database import StoredConversation, StoredItem, check_size

_PAYLOADS_IN_A_CONVERSATION = 4


@dataclass(frozen=True)
class Conversation:
    """A request's items, parsed for the prompt and encoded for the store."""

    items: list[Item]
    history: list[bytes]
    input: list[StoredItem]  # empty if the response is not stored
    cache_salt: str | None  # the request's, or else that of the response that it continues
    size_bytes: int  # of what was read from the store

    @classmethod
    async def load(cls, body: ResponsesBody, app_state: AppState) -> Self:
        store, server = app_state.responses, app_state.config.server
        max_bytes = _PAYLOADS_IN_A_CONVERSATION * server.payload_limit
        previous: StoredConversation | None = StoredConversation([], [], None)
        if body.previous_response_id is not None:
            previous = await store.conversation(body.previous_response_id)
        if previous is None:
            raise PreviousResponseNotFoundError(
                f"Previous response with id '{body.previous_response_id}' not found. "
                "It was never stored, or has been deleted or evicted"
            )
        history, salt = previous.input + previous.output, body.cache_salt or previous.cache_salt
        if len(history) + len(body.input) > MAX_ITEMS:
            raise InvalidRequestError(f"input: the conversation has over {MAX_ITEMS} items")
        ids = [item.id for item in body.input if item.id and _needs_look_up(item)]
        found = await store.items(ids, max_bytes) if ids else []
        size_bytes = sum(map(len, history)) + sum(len(one) for one in found if one)
        if size_bytes > max_bytes:
            raise InvalidRequestError(f"input: the conversation is over {max_bytes} bytes")

        def build() -> tuple[list[Item], list[StoredItem]]:
            items: list[Item] = [msgspec.json.decode(one) for one in history]
            stored, taken = [], {item["id"] for item in items}
            referenced = dict(zip(ids, found, strict=True))
            for index, given in enumerate(body.input):
                item, own_id = _resolved(given, index, referenced), None
                if not item.get("id") or item["id"] in taken:  # paging needs each to be unique
                    item["id"] = own_id = new_id(item["type"])
                taken.add(item["id"])
                items.append(item)
                if body.store:
                    stored.append(StoredItem(own_id, msgspec.json.encode(item)))
            if body.store:  # now, rather than after generating
                total = sum(map(len, history)) + sum(len(one.body) for one in stored)
                check_size(total, server.responses_max_bytes)
            return items, stored

        items, stored = await app_state.engine.run_in_thread(build, size_bytes)
        return cls(items, history, stored, salt, size_bytes)


def _needs_look_up(item: InputItem) -> bool:
    """Some clients send back only the id of a reasoning item."""
    if isinstance(item, ReasoningItem):
        return not (item.content or item.encrypted_content)
    return isinstance(item, ItemReference)


def _resolved(item: InputItem, index: int, referenced: dict[str, bytes | None]) -> Item:
    if _needs_look_up(item) and (stored := referenced.get(item.id or "")):
        return dict(msgspec.json.decode(stored))
    if isinstance(item, ItemReference):
        raise NotFoundError(
            f"input.{index}: Item with id '{item.id}' not found. "
            "Its response was never stored, or has been deleted or evicted"
        )
    return item.normalized()
