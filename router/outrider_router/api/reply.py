"""Runs a query and sends its answer, for as long as the client is there."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider_router.api.failures import describe_failure
from outrider_router.api.headers import opening_headers, timing_headers
from outrider_router.api.served import Served
from outrider_router.errors import ClientGoneError, RequestError
from outrider_router.generation import Answer, Generation
from outrider_router.query import Query
from outrider_router.text.output import Token

_Result = TypeVar("_Result")
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_encode = msgspec.json.Encoder().encode


class Format(Protocol):
    """One request's answer in a dialect."""

    def whole(self, answer: Answer) -> object:
        """Called off the event loop."""

    def events(self, generation: Generation, token: Token) -> Iterable[object]:
        """Called for each token in turn."""

    def last_events(self, answer: Answer) -> Iterable[object]: ...


class Job(NamedTuple):
    query: Query
    form: Format
    stream: bool


def json_response(content: object, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), headers=headers, media_type="application/json")


async def attended(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Cancel `work` if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientGoneError("the client has left")
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


class Reply(Response):
    """The status waits for the first token, so that any error before it gets its own."""

    def __init__(self, served: Served, job: Job) -> None:
        super().__init__()
        self._served = served
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            if self._job.stream:
                await attended(receive, self._stream(scope["path"], send))
            else:
                response = await attended(receive, self._whole())
                await response(scope, receive, send)

    async def _whole(self) -> Response:
        generator, (query, form, _) = self._served.generator, self._job
        answer = await generator.complete(query)
        headers = opening_headers(self._served, query) | timing_headers(query, answer)
        return await generator.in_thread(lambda: json_response(form.whole(answer), headers))

    async def _stream(self, path: str, send: Send) -> None:
        query, form, _ = self._job
        headers = _STREAM_HEADERS | opening_headers(self._served, query)
        async with self._served.generator.generate(query) as answer:
            tokens = await answer.mailbox.take()
            raw = [(key.encode(), value.encode()) for key, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            unfinished = len(answer.generations)
            try:
                while True:
                    # A write costs more than an event, so all the tokens that wait leave in one.
                    events: list[object] = []
                    for index, token in tokens:
                        events += form.events(answer.generations[index], token)
                        unfinished -= token.finish is not None
                    if not unfinished:
                        break
                    if body := _frames(events):
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                    tokens = await answer.mailbox.take()
                events += form.last_events(answer)
            except RequestError as error:
                events = [describe_failure(path, error)[1]]
        await send({"type": "http.response.body", "body": _frames(events)})


def _frames(events: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(event) for event in events])
