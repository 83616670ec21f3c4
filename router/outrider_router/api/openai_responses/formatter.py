"""Writes a response, whole or as typed events, and stores it before its end is sent."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

import msgspec

from outrider_router.api.app_state import AppState
from outrider_router.api.error_responses import ErrorReply
from outrider_router.api.generation import ResponseFormatter
from outrider_router.api.openai_responses.conversation import Conversation
from outrider_router.api.openai_responses.output_items import Event, OutputItems
from outrider_router.api.openai_responses.request.body import ResponsesBody
from outrider_router.api.openai_responses.request.input_items import Item
from outrider_router.api.openai_responses.toolset import Toolset
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import RequestError
from outrider_router.outputs.chat_events import Text
from outrider_router.outputs.detokenizer import OutputToken
from outrider_router.response_store.database import StoredItem, StoredResponse

_encode = msgspec.json.encode
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesFormatter(ResponseFormatter):
    """Writes one response. A whole one is built from a stream's events, so the two agree."""

    names_events = True

    def __init__(
        self,
        head: dict[str, Any],
        body: ResponsesBody,
        conversation: Conversation,
        toolset: Toolset,
        app_state: AppState,
    ) -> None:
        """`head` has the fields that are known before anything is generated."""
        self._head, self._app_state = head, app_state
        self._is_stream, self._top_count = body.stream, body.top_logprobs
        self._to_store = conversation if body.store else None
        encodes = not body.store or "reasoning.encrypted_content" in body.include
        self._output = OutputItems(toolset.offered, encodes_reasoning=encodes)
        # The tokens whose text the parser still holds. None without logprobs.
        self._held: list[OutputToken] | None = [] if body.wants_logprobs else None
        self._numbers = count()
        self._closing: list[Event] = []
        self._status, self._response = "in_progress", b""

    def opening_events(self, output: RequestOutput) -> Iterable[object]:
        response = msgspec.Raw(_encode(self._response_object("in_progress")))
        kinds = ("response.created", "response.in_progress")
        return self._numbered({"type": kind, "response": response} for kind in kinds)

    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterable[object]:
        return self._numbered(self._events(token))

    async def finish(self, output: RequestOutput) -> None:
        (completion,) = output.outputs
        finish = completion.tokens[-1].finish
        is_cut = finish is not None and finish.is_cut

        def build() -> list[StoredItem]:
            for token in () if self._is_stream else completion.tokens:
                deque(self._events(token), 0)
            self._closing += self._output.end(is_complete=not is_cut)
            if is_cut:
                details = {"reason": "max_output_tokens"}
                return self._conclude("incomplete", completion, incomplete_details=details)
            return self._conclude("completed", completion, completed_at=int(time.time()))

        size = len(completion.tokens) * (1 + self._top_count)
        await self._store(await self._app_state.engine.run_in_thread(build, size, may_refuse=False))

    async def fail(self, output: RequestOutput, error: ErrorReply) -> None:
        self._closing += self._output.end(is_complete=False)
        code = _ERROR_CODES.get(error.status, "server_error")
        details = {"code": code, "message": error.body["error"]["message"]}
        self._closing.append({"type": "error", "param": None, **details})
        with suppress(RequestError):  # the store itself may be what has failed
            await self._store(self._conclude("failed", output.outputs[0], error=details))

    def full_response(self, output: RequestOutput) -> object:
        return msgspec.Raw(self._response)

    def final_events(self, output: RequestOutput) -> Iterable[object]:
        return self._last_events()

    def error_events(self, error: ErrorReply) -> Iterable[object]:
        return self._last_events()

    def _last_events(self) -> Iterator[Event]:
        last = {"type": f"response.{self._status}", "response": msgspec.Raw(self._response)}
        return self._numbered([*self._closing, last])

    def _numbered(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            event["sequence_number"] = next(self._numbers)
            yield event

    def _events(self, token: OutputToken) -> Iterator[Event]:
        held = self._held
        if held is not None and not token.special:
            held.append(token)
        for event in token.events:
            if held and isinstance(event, Text):
                text = "".join(one.text for one in token.events if isinstance(one, Text))
                tokens = held if self._output.is_in_message else _tokens_of(text, held)
                logprobs = [self._logprob(one) for one in tokens]
                held.clear()
                yield from self._output.add(event, logprobs)
            else:
                yield from self._output.add(event)
        if held and token.events:
            held.clear()

    def _logprob(self, token: OutputToken) -> msgspec.Raw:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            raw = self._app_state.engine.tokenizer.vocabulary.bytes_of(token_id)
            text = raw.decode(errors="backslashreplace")
            return {"token": text, "logprob": logprob, "bytes": list(raw)}

        ranking = zip(token.top.token_ids, token.top.logprobs, strict=True) if token.top else ()
        top = [entry(*pair) for pair in islice(ranking, self._top_count)]
        return msgspec.Raw(_encode(entry(token.id, token.logprob) | {"top_logprobs": top}))

    def _response_object(self, status: str) -> dict[str, Any]:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | unset | {"status": status, "output": self._output.items}

    def _conclude(self, status: str, done: CompletionOutput, **fields: Any) -> list[StoredItem]:
        """Builds the final response. Returns its output as later requests will read it."""
        self._status = status
        self._response = _encode(self._response_object(status) | {"usage": _usage(done)} | fields)
        items = self._output.items if self._to_store else []
        return [StoredItem(item["id"], _encode(_as_history(item))) for item in items]

    async def _store(self, output: list[StoredItem]) -> None:
        if (conversation := self._to_store) is None:
            return
        store, previous_id = self._app_state.responses, self._head["previous_response_id"]
        salt, items = conversation.cache_salt, conversation.input
        response = StoredResponse(
            self._head["id"], previous_id, salt, self._response, items, output
        )
        if not await store.put(response):  # what it continues has gone while it ran
            response.previous_id = None
            response.input = [StoredItem(None, item) for item in conversation.history] + items
            await store.put(response)


def _tokens_of(text: str, held: list[OutputToken]) -> list[OutputToken]:
    """From the one in which the text begins. Any before it were markers."""
    written, start = b"".join(token.raw for token in held), len(held)
    missing = len(written) - max(0, written.rfind(text.encode()))
    while start and missing > 0:
        start -= 1
        missing -= len(held[start].raw)
    return held[start:]


def _as_history(item: Item) -> Item:
    if item["type"] == "message":
        return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
    return item


def _usage(completion: CompletionOutput) -> dict[str, Any]:
    input_tokens, output_tokens = len(completion.prompt_ids), len(completion.tokens)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {
            "cached_tokens": completion.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }
