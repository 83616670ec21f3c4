"""Runs a `GenerateRequest` and sends its output, whole or as a stream, until the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, TypeVar

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider_router.api.app_state import AppState
from outrider_router.api.error_responses import ErrorReply, report_error
from outrider_router.api.sse import EventStream
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.errors import ClientGoneError, RequestError
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.outputs.detokenizer import OutputToken
from outrider_router.telemetry.request_context import current_request_context

_Result = TypeVar("_Result")
_encode = msgspec.json.Encoder().encode


class ResponseFormatter(ABC):
    """Writes one request's output in a dialect."""

    names_events: ClassVar[bool] = False  # each event is a dict, whose "type" is its `event:` line
    keep_alive_event: ClassVar[object] = None  # sent while a stream is idle; None for a comment

    def headers(self) -> dict[str, str]:
        """The dialect's own, for a whole response and a stream alike."""
        return {}

    @abstractmethod
    def full_response(self, output: RequestOutput) -> object:
        """The body of a response that is not streamed. Called off the event loop."""

    def prepare_prompt(self, completion: CompletionOutput) -> None:  # noqa: B027
        """Called off the event loop, before a choice's first events, if its prompt is scored."""

    def opening_events(self, output: RequestOutput) -> Iterable[object]:
        """Those that begin the stream. The first token has come, so the prompt is counted."""
        return ()

    @abstractmethod
    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterable[object]:
        """Called for each token in turn."""

    async def finish(self, output: RequestOutput) -> None:  # noqa: B027
        """Awaited before `full_response` or `final_events`, for example to store the response."""

    async def fail(self, output: RequestOutput, error: ErrorReply) -> None:  # noqa: B027
        """Likewise, before `error_events`."""

    def final_events(self, output: RequestOutput) -> Iterable[object]:
        """Those that end the stream."""
        return ()

    def error_events(self, error: ErrorReply) -> Iterable[object]:
        """Those that end a stream that fails after it has begun."""
        return (error.body,)


def json_response(content: object, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), headers=headers, media_type="application/json")


def _listed_tokens(output: RequestOutput) -> int:
    """How many tokens the response may list, the top logprobs included."""
    count = 0
    for completion in output.outputs:
        top = completion.tokens[0].top if completion.tokens else None
        width = 1 + (len(top.token_ids) if top else 0)
        count += width * (len(completion.tokens) + len(completion.prompt_logprobs))
    return count


def _with_choices_encoded(content: object) -> object:
    """The encoder holds the GIL for the whole of a call, so each choice gets a call of its own."""
    if isinstance(content, dict) and len(content.get("choices", ())) > 1:
        return content | {"choices": [msgspec.Raw(_encode(one)) for one in content["choices"]]}
    return content


async def cancel_on_disconnect(receive: Receive, work: Coroutine[Any, Any, _Result]) -> _Result:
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


class GenerationResponse(Response):
    """Generates as it is sent. The status waits for the first token, so an early error sets it."""

    def __init__(
        self,
        app_state: AppState,
        request: GenerateRequest,
        formatter: ResponseFormatter,
        stream: bool,
    ) -> None:
        super().__init__()
        self._app_state, self._request, self._formatter = app_state, request, formatter
        self._is_stream = current_request_context().is_stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            if self._is_stream:
                await cancel_on_disconnect(receive, self._stream(scope, send))
            else:
                response = await cancel_on_disconnect(receive, self._complete())
                await response(scope, receive, send)

    async def _complete(self) -> Response:
        engine, request, formatter = self._app_state.engine, self._request, self._formatter
        output = await engine.complete(request)
        await formatter.finish(output)
        headers = self._common_headers() | _timing_headers(request, output)
        return await engine.run_in_thread(
            lambda: json_response(_with_choices_encoded(formatter.full_response(output)), headers),
            _listed_tokens(output),
            may_refuse=False,
        )

    async def _stream(self, scope: Scope, send: Send) -> None:
        engine, request, formatter = self._app_state.engine, self._request, self._formatter
        async with engine.generate(request) as output:
            tokens = await output.output_queue.take()
            stream = EventStream(
                send,
                self._app_state.config.server.stream_keep_alive,
                named=formatter.names_events,
                keep_alive_event=formatter.keep_alive_event,
            )
            unfinished = len(output.outputs)
            unprepared = set(range(unfinished)) if request.score_prompt else set()
            events: list[object] = []
            try:
                await stream.open(self._common_headers())
                events += formatter.opening_events(output)
                while True:
                    # A write costs more than an event, so all the tokens that wait leave in one.
                    for index, token in tokens:
                        if index in unprepared:
                            unprepared.remove(index)
                            work = partial(formatter.prepare_prompt, output.outputs[index])
                            await engine.run_in_thread(work, may_refuse=False)
                        events += formatter.stream_events(output.outputs[index], token)
                        unfinished -= token.finish is not None
                    if not unfinished:
                        break
                    if events:
                        await stream.write(events)
                        events = []
                    tokens = await output.output_queue.take()
                await formatter.finish(output)
                events += formatter.final_events(output)
            except RequestError as error:
                await formatter.fail(output, reply := report_error(scope, error))
                events += formatter.error_events(reply)
            finally:
                stream.stop_keeping_alive()
        await stream.write(events, more=False)

    def _common_headers(self) -> dict[str, str]:
        """TGI's that a stream has too, and the dialect's."""
        return {
            "x-compute-type": self._app_state.compute_type,
            "x-compute-characters": str(self._request.characters),
        } | self._formatter.headers()


def _timing_headers(request: GenerateRequest, output: RequestOutput) -> dict[str, str]:
    """TGI's headers for a whole response."""
    firsts, times = output.outputs[:: request.choices], output.times()
    values = {
        "x-prompt-tokens": sum(len(completion.prompt_ids) for completion in firsts),
        "x-generated-tokens": output.generated_tokens,
        **{f"x-{name.replace('_', '-')}": time * 1000 for name, time in times._asdict().items()},
    }
    whole = {name: str(int(value)) for name, value in values.items()}
    return {"x-compute-time": f"{times.total_time:.6f}"} | whole
