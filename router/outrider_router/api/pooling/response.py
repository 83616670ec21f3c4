"""Runs a pooling route's work until its client leaves, and sends the answer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider_router.api.app_state import AppState
from outrider_router.api.generation import cancel_on_disconnect
from outrider_router.errors import ClientGoneError, PromptTooLongError

_VALUES_PER_WRITE = 1 << 15  # about 3 ms of the event loop

_encode = msgspec.json.Encoder().encode


class Listing(NamedTuple):
    """An answer whose bulk is one JSON list. Its items are made a few at a time, as they leave."""

    length: int
    items: Callable[[slice], Sequence[object]]
    prompt_tokens: int
    values_per_item: int = 1
    within: tuple[Mapping[str, object], str] | None = None  # an object, and the list's key in it

    def parts(self) -> Iterator[tuple[bytes, bool]]:
        """Each part of the JSON, and whether more follow."""
        before, closing = b"[", b"]"
        if self.within is not None:
            fields, key = self.within
            before, closing = _encode({**fields, key: []}).removesuffix(b"]}"), b"]}"
        step = max(_VALUES_PER_WRITE // self.values_per_item, 1)
        for start in range(0, self.length, step):
            stop = min(start + step, self.length)
            items, has_more = _encode(self.items(slice(start, stop))), stop < self.length
            yield (
                b"".join((before, memoryview(items)[1:-1], b"" if has_more else closing)),
                has_more,
            )
            before = b","


def usage(prompt_tokens: int) -> dict[str, int]:
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}


class PoolingResponse(Response):
    """The request counts until it is sent, so the cap on requests bounds the vectors held."""

    def __init__(self, app_state: AppState, answer: Callable[[AppState], Awaitable[Listing]]):
        super().__init__()
        self._app_state, self._answer = app_state, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            await cancel_on_disconnect(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        with self._app_state.engine.count_request():
            try:
                listing = await self._answer(self._app_state)
            except PromptTooLongError as error:
                raise PromptTooLongError(f"{error}; with truncate set to true it is cut") from None
            headers = [
                (b"content-type", b"application/json"),
                (b"x-compute-type", self._app_state.compute_type.encode()),
                (b"x-compute-tokens", b"%d" % listing.prompt_tokens),
            ]
            for number, (part, has_more) in enumerate(listing.parts()):
                if number == 0:
                    headers += [] if has_more else [(b"content-length", b"%d" % len(part))]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": part, "more_body": has_more})
                if has_more:
                    await asyncio.sleep(0)  # `send` waits only for a slow client
