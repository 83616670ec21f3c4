"""OpenAI's routes and answers."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from outrider_router import __version__
from outrider_router.api.bodies import JsonRoute
from outrider_router.api.openai_bodies import ChatBody, CompletionBody, SharedBody
from outrider_router.api.reply import Reply
from outrider_router.generation import Generation
from outrider_router.generator import Generator
from outrider_router.text.output import Finish, Token

_FINISH_REASONS = {None: None, Finish.EOS: "stop", Finish.STOP: "stop", Finish.LENGTH: "length"}


class _Format(ABC):
    stream_end = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: SharedBody, model_id: str, *, with_logprobs: bool) -> None:
        self._stream = body.stream
        self._with_logprobs = with_logprobs
        self._with_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_id,
            "system_fingerprint": f"{__version__}-native",
        }

    def whole(self, generation: Generation) -> object:
        choice = self._choice(generation.text, generation.tokens)
        return {**self._head, "choices": [choice], "usage": _usage(generation)}

    def events(self, generation: Generation, token: Token) -> Iterator[object]:
        if token.text or token.finish or self._with_logprobs:
            yield {**self._head, "choices": [self._choice(token.text, [token])], "usage": None}
        if token.finish and self._with_usage:
            yield {**self._head, "choices": [], "usage": _usage(generation)}

    def _choice(self, text: str, tokens: Sequence[Token]) -> dict[str, Any]:
        return {
            "index": 0,
            **self._content(text),
            "logprobs": self._logprobs(tokens) if self._with_logprobs else None,
            "finish_reason": _FINISH_REASONS[tokens[-1].finish],
        }

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]: ...


class _CompletionFormat(_Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        names = [_name(token) for token in tokens]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token.text)
        logprobs = [token.logprob for token in tokens]
        return {
            "tokens": names,
            "token_logprobs": logprobs,
            "top_logprobs": None,
            "text_offset": offsets,
        }


class _ChatFormat(_Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _role_sent = False

    def _content(self, text: str) -> dict[str, Any]:
        if self._role_sent:  # OpenAI's client joins the strings that deltas repeat
            return {"delta": {"content": text}}
        self._role_sent = True
        return {"delta" if self._stream else "message": {"role": "assistant", "content": text}}

    def _logprobs(self, tokens: Sequence[Token]) -> dict[str, Any]:
        return {
            "content": [
                {"token": _name(t), "logprob": t.logprob, "bytes": list(t.raw), "top_logprobs": []}
                for t in tokens
            ]
        }


def _name(token: Token) -> str:
    return token.raw.decode(errors="backslashreplace")


def _usage(generation: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": len(generation.tokens),
        "total_tokens": generation.prompt_tokens + len(generation.tokens),
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }


def openai_routes(generator: Generator, model_id: str) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    @routes.post("/completions")
    async def completions(body: CompletionBody) -> Response:
        form = _CompletionFormat(body, model_id, with_logprobs=body.logprobs is not None)
        return Reply(generator, body.to_query(), form, stream=body.stream)

    @routes.post("/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        form = _ChatFormat(body, model_id, with_logprobs=body.logprobs)
        return Reply(generator, body.to_query(), form, stream=body.stream)

    return routes
