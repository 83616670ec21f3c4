"""Reads an upload, transcribes it, and sends the text, whole or as a stream."""

import io
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Literal, TypeVar

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from outrider_router.api.app_state import AppState
from outrider_router.api.audio import formats
from outrider_router.api.audio.bodies import AudioForm, HubBody
from outrider_router.api.audio.uploads import MultipartForm, UploadReader
from outrider_router.api.bodies import parse_json
from outrider_router.api.error_responses import report_error
from outrider_router.api.generation import cancel_on_disconnect
from outrider_router.api.sse import EventStream
from outrider_router.engine.transcription.transcript import Transcript, TranscriptionRequest
from outrider_router.errors import ClientGoneError, RequestError
from outrider_router.telemetry.request_context import current_request_context

_Model = TypeVar("_Model", bound=BaseModel)


class DeferredResponse(Response):
    """Its work is done as it is sent, so an upload is held and counted no longer than that."""

    def __init__(self, respond: Callable[[Request, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            await self._respond(Request(scope, receive), send)


class AudioResponder:
    """Each dialect's way from a request to its response."""

    def __init__(self, app_state: AppState) -> None:
        assert app_state.transcriber is not None
        config = app_state.config
        self._engine, self._transcriber = app_state.engine, app_state.transcriber
        self._keep_alive_seconds = config.server.stream_keep_alive
        self._uploads = UploadReader(
            config.multimodal.max_audio_bytes, config.server.client_timeout
        )

    async def openai(
        self, task: Literal["transcribe", "translate"], http: Request, send: Send
    ) -> None:
        async with AsyncExitStack() as stack:
            form = MultipartForm(http.headers.get("content-type", ""))
            stack.callback(form.close)
            await stack.enter_async_context(self._uploads.read(http, form.write))
            body = _validated(AudioForm, form.fields())
            request = body.to_request(task)
            if body.stream:
                current_request_context().is_stream = True
                await cancel_on_disconnect(http.receive, self._stream(request, http.scope, send))
                return

            def format_(transcript: Transcript) -> Response:
                code = "en" if task == "translate" else transcript.language or ""
                name = self._transcriber.tokens.language_names.get(code, code)
                return formats.openai_response(transcript, body.response_format, task, name)

            await self._send_whole(request, format_, http, send)

    async def hub(self, http: Request, send: Send) -> None:
        async with self._uploads.read(http, (content := io.BytesIO()).write):
            request, with_chunks = TranscriptionRequest(content.getvalue()), False
            if http.headers.get("content-type", "").lower().startswith("application/json"):
                parse = partial(_hub_body, request.file)
                body = await self._engine.run_in_thread(parse, len(request.file), may_refuse=False)
                request, with_chunks = body.to_request(), body.parameters.return_timestamps
                del parse
            content.close()
            format_ = partial(formats.hub_response, with_chunks=with_chunks)
            await self._send_whole(request, format_, http, send)

    async def _send_whole(
        self,
        request: TranscriptionRequest,
        format_: Callable[[Transcript], Response],
        http: Request,
        send: Send,
    ) -> None:
        transcript = await cancel_on_disconnect(http.receive, self._transcriber.transcribe(request))
        response = await self._engine.run_in_thread(
            partial(format_, transcript), len(transcript.text), may_refuse=False
        )
        response.headers["x-generated-tokens"] = str(current_request_context().usage.output_tokens)
        await response(http.scope, http.receive, send)

    async def _stream(self, request: TranscriptionRequest, scope: Scope, send: Send) -> None:
        """The status waits for the first part, so that an early error sets it."""
        stream: EventStream | None = None
        has_text = False

        async def opened() -> EventStream:
            nonlocal stream
            if stream is None:
                stream = EventStream(
                    send, self._keep_alive_seconds, named=False, keep_alive_event=None
                )
                await stream.open({})
            return stream

        async def write(part: Transcript) -> None:
            nonlocal has_text
            events = list(formats.delta_events(part, is_first=not has_text))
            has_text |= bool(events)
            await (await opened()).write(events)

        try:
            last = formats.done_event(await self._transcriber.transcribe(request, write))
            await opened()
        except RequestError as error:
            if stream is None:
                raise
            last = report_error(scope, error).body
        finally:
            if stream is not None:
                stream.stop_keeping_alive()
        await (await opened()).write([last], more=False)


def _validated(kind: type[_Model], fields: object) -> _Model:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError(error.errors()[:1]) from None


def _hub_body(content: bytes) -> HubBody:
    try:
        fields = parse_json(content)
    except ValueError as error:
        raise HTTPException(400, f"the body {error}") from None
    return _validated(HubBody, fields)
