"""Runs a query and sends its answer, for as long as the client is there."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider_router.api.app_state import AppState
from outrider_router.api.error_responses import failure_event
from outrider_router.api.sse import EventStream
from outrider_router.api.timing_headers import opening_headers, timing_headers
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import ClientGoneError, RequestError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.detokenizer import Token

_Result = TypeVar("_Result")
_encode = msgspec.json.Encoder().encode


class Format(Protocol):
    """One request's answer in a dialect."""

    def whole(self, answer: RequestOutput) -> object:
        """Called off the event loop."""

    def prepare(self, generation: CompletionOutput) -> None:
        """Called off the event loop, before a choice's first events, if its prompt is scored."""

    def events(self, generation: CompletionOutput, token: Token) -> Iterable[object]:
        """Called for each token in turn."""

    def last_events(self, answer: RequestOutput) -> Iterable[object]: ...


class Job(NamedTuple):
    query: GenerateRequest
    form: Format
    stream: bool


def json_response(content: object, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), headers=headers, media_type="application/json")


def _listed_tokens(answer: RequestOutput) -> int:
    """How many an answer may list, the alternatives included."""
    count = 0
    for generation in answer.generations:
        top = generation.tokens[0].top if generation.tokens else None
        width = 1 + (len(top.token_ids) if top else 0)
        count += width * (len(generation.tokens) + len(generation.prompt_logprobs))
    return count


def _with_choices_encoded(content: object) -> object:
    """The encoder holds the GIL for the whole of a call, so each choice gets a call of its own."""
    if isinstance(content, dict) and len(content.get("choices", ())) > 1:
        return content | {"choices": [msgspec.Raw(_encode(one)) for one in content["choices"]]}
    return content


async def attended(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
    """Cancel `work` if the client leaves. The request's body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            working.cancel()
            await asyncio.wait([working])  # so that its spans end before the request's does
            raise ClientGoneError("the client has left")
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        del working  # its error's traceback holds this frame


class Reply(Response):
    """The status waits for the first token, so that any error before it gets its own."""

    def __init__(self, app_state: AppState, job: Job) -> None:
        super().__init__()
        self._app_state = app_state
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            if self._job.stream:
                await attended(receive, self._stream(scope["path"], send))
            else:
                response = await attended(receive, self._whole())
                await response(scope, receive, send)

    async def _whole(self) -> Response:
        engine, (query, form, _) = self._app_state.engine, self._job
        answer = await engine.complete(query)
        headers = opening_headers(self._app_state, query) | timing_headers(query, answer)
        return await engine.in_thread(
            lambda: json_response(_with_choices_encoded(form.whole(answer)), headers),
            _listed_tokens(answer),
            may_refuse=False,
        )

    async def _stream(self, path: str, send: Send) -> None:
        engine, (query, form, _) = self._app_state.engine, self._job
        async with engine.generate(query) as answer:
            tokens = await answer.output_queue.take()
            stream = EventStream(send, self._app_state.config.server.stream_keep_alive)
            unfinished = len(answer.generations)
            unprepared = set(range(unfinished)) if query.score_prompt else set()
            try:
                await stream.open(opening_headers(self._app_state, query))
                while True:
                    # A write costs more than an event, so all the tokens that wait leave in one.
                    events: list[object] = []
                    for index, token in tokens:
                        if index in unprepared:
                            unprepared.remove(index)
                            work = partial(form.prepare, answer.generations[index])
                            await engine.in_thread(work, may_refuse=False)
                        events += form.events(answer.generations[index], token)
                        unfinished -= token.finish is not None
                    if not unfinished:
                        break
                    if events:
                        await stream.write(events)
                    tokens = await answer.output_queue.take()
                events += form.last_events(answer)
            except RequestError as error:
                events = [failure_event(path, error)]
            finally:
                stream.stop_keeping_alive()
        await stream.write(events, more=False)
