"""Runs a query and sends its answer, for as long as the client is there."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider_router.api.failures import describe_failure
from outrider_router.errors import RequestError
from outrider_router.generation import Generation
from outrider_router.generator import Generator
from outrider_router.query import Query
from outrider_router.text.output import Token

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


class Format(Protocol):
    """One request's answer in a dialect."""

    stream_end: bytes

    def whole(self, generation: Generation) -> object: ...

    def events(self, generation: Generation, token: Token) -> Iterable[object]:
        """Called for each token in turn."""


class Reply(Response):
    """The status waits for the first token, so that any error before it gets its own."""

    def __init__(self, generator: Generator, query: Query, form: Format, *, stream: bool) -> None:
        super().__init__()
        self._generator = generator
        self._query = query
        self._form = form
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope, receive, send))
        departure = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            departure.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._generator.generate(self._query) as generation:
            tokens = await generation.take()
            if self._stream:
                await self._send_events(generation, tokens, scope["path"], send)
                return
            while not generation.finished:
                await generation.take()
        body = _encode(self._form.whole(generation))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_events(
        self, generation: Generation, tokens: list[Token], path: str, send: Send
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                # A write costs more than an event, so all the tokens that wait leave in one.
                body = b"".join(
                    [_frame(event) for t in tokens for event in self._form.events(generation, t)]
                )
                if tokens[-1].finish is not None:
                    break
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                tokens = await generation.take()
        except RequestError as error:
            body = _frame(describe_failure(path, error)[1])
        else:
            body += self._form.stream_end
        await send({"type": "http.response.body", "body": body})


def _frame(event: object) -> bytes:
    return b"data: %b\n\n" % _encode(event)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
