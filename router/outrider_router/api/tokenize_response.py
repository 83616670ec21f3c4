"""The responses of /tokenize and /chat_tokenize, which are written a chunk at a time."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

import msgspec
import numpy as np
from fastapi import Response
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from outrider_router.api.app_state import AppState
from outrider_router.api.generation import cancel_on_disconnect
from outrider_router.errors import ClientGoneError, InvalidRequestError, OverloadedError
from outrider_router.inputs.chunked_tokenizer import ID, START, STOP
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.memory_budgets import TOKENIZE_RESPONSES
from outrider_router.inputs.prompt_tokens import special_ids
from outrider_router.inputs.tokenizer import ModelTokenizer

MAX_CHARACTERS = 2_000_000

_TOKENS_PER_WRITE = 4096
_MAX_HELD_BYTES = 96 << 20
_WINDOW_BYTES = 2 << 20  # about what an unfinished response holds besides its text


class _Span(msgspec.Struct, gc=False):
    id: int
    text: str
    start: int
    stop: int


class TokenSpan(BaseModel):
    """A token, and its place in the text."""

    id: int
    text: str
    start: int = Field(description="In UTF-8 bytes, like `stop`.")
    stop: int


class TokenizeResponse(Response):
    """Tokenizes as it is sent, within a limit on the memory that unfinished responses hold."""

    def __init__(
        self, app_state: AppState, prompt: str | TemplatedPrompt, add_special: bool | None
    ) -> None:
        super().__init__()
        self._engine, self._tokenizer = app_state.engine, app_state.engine.tokenizer
        self._prompt, self._add_special = prompt, add_special

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientGoneError):
            await cancel_on_disconnect(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        engine, prompt = self._engine, self._prompt
        with engine.count_request():
            async with engine.expand_media([prompt]) as (found,):
                prompt = found.prompt if isinstance(found, MultimodalPrompt) else prompt
            text = prompt.text if isinstance(prompt, TemplatedPrompt) else prompt
            if len(text) > MAX_CHARACTERS:
                raise InvalidRequestError(
                    f"the text to tokenize is over {MAX_CHARACTERS} characters"
                )
            is_chat = isinstance(self._prompt, TemplatedPrompt)
            chunks = _json_chunks(prompt, text, self._tokenizer, self._add_special, is_chat)
            headers = [(b"content-type", b"application/json")]
            if len(text) <= self._tokenizer.window_chars:
                body = await engine.run_in_thread(lambda: b"".join(chunks), len(text))
                headers.append((b"content-length", b"%d" % len(body)))
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            else:
                with self._holding(sys.getsizeof(text) + _WINDOW_BYTES):
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    await self._stream(chunks, len(text), send)
                body = b""
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, chunks: Iterator[bytes], characters: int, send: Send) -> None:
        in_thread = self._engine.run_in_thread
        while chunk := await in_thread(lambda: next(chunks, b""), characters, may_refuse=False):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

    @contextmanager
    def _holding(self, size_bytes: int) -> Iterator[None]:
        if TOKENIZE_RESPONSES.is_over(_MAX_HELD_BYTES, size_bytes):
            raise OverloadedError("too many long texts are being tokenized at once")
        TOKENIZE_RESPONSES.add(size_bytes)
        try:
            yield
        finally:
            TOKENIZE_RESPONSES.add(-size_bytes)


def _json_chunks(
    prompt: str | TemplatedPrompt,
    text: str,
    tokenizer: ModelTokenizer,
    add_special: bool | None,
    is_chat: bool,
) -> Iterator[bytes]:
    """A list of tokens, with the templated text if it is a chat's. No chunk is empty."""
    leading, trailing = (
        [_Span(token_id, "", 0, 0) for token_id in token_ids]
        for token_ids in special_ids(prompt, tokenizer, add_special)
    )
    separator = b""
    yield b'{"tokenize_response":[' if is_chat else b"["
    for spans in filter(None, chain([leading], _spans(text, tokenizer), [trailing])):
        yield separator + msgspec.json.encode(spans)[1:-1]
        separator = b","
    yield b'],"templated_text":%b}' % msgspec.json.encode(text) if is_chat else b"]"


def _spans(text: str, tokenizer: ModelTokenizer) -> Iterator[list[_Span]]:
    """Their offsets count UTF-8 bytes."""
    position = position_bytes = 0  # one place, in characters and in bytes
    for chunk in tokenizer.chunks(text):
        for first in range(0, len(chunk), _TOKENS_PER_WRITE):
            tokens = chunk[first : first + _TOKENS_PER_WRITE]
            offsets = tokens[:, START : STOP + 1]
            low = int(offsets.min())
            position_bytes += len(text[position:low].encode()) - len(text[low:position].encode())
            position = low
            # A character starts at each byte that is no continuation byte.
            raw = np.frombuffer(text[low : offsets.max()].encode() + b" ", np.uint8)
            in_bytes = np.flatnonzero(raw & 0xC0 != 0x80)[offsets - low] + position_bytes
            texts = map(text.__getitem__, map(slice, *offsets.T.tolist()))
            yield list(map(_Span, tokens[:, ID].tolist(), texts, *in_bytes.T.tolist()))
