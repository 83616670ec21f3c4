"""TGI's own dialect."""

from collections.abc import Iterator
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import Field

from outrider_router.api.bodies import Body, JsonRoute, Stops
from outrider_router.api.reply import Reply
from outrider_router.generation import Generation
from outrider_router.generator import Generator
from outrider_router.query import Query, resolve_sampling
from outrider_router.text.output import Finish, Token

# TGI refuses a request only if this many new tokens do not fit, and cuts longer ones short.
_MAX_REQUIRED_TOKENS = 1024


class Parameters(Body):
    do_sample: bool = False
    temperature: float = Field(default=1.0, ge=0)
    top_k: int | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    max_new_tokens: int | None = Field(default=None, ge=1)
    stop: Stops = Field(default_factory=list)
    details: bool = False
    return_full_text: bool = False

    unsupported: ClassVar = {
        "adapter_id": (),
        "best_of": (1,),
        "decoder_input_details": (False,),
        "frequency_penalty": (0,),
        "grammar": (),
        "repetition_penalty": (1,),
        "top_n_tokens": (0,),
        "truncate": (),
        "typical_p": (1,),
        "watermark": (False,),
    }


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters(do_sample=True)

    def to_query(self) -> Query:
        asked = self.parameters
        samples = (
            asked.do_sample
            or asked.temperature != 1
            or asked.top_k is not None
            or asked.top_p not in (None, 1)
        )
        temperature = asked.temperature if samples else 0
        return Query(
            self.inputs,
            resolve_sampling(temperature, asked.top_k, asked.top_p, asked.seed),
            max_new_tokens=asked.max_new_tokens,
            required_new_tokens=min(asked.max_new_tokens or 1, _MAX_REQUIRED_TOKENS),
            stops=asked.stop,
            keep_stop=True,
        )


class _Format:
    stream_end = b""

    def __init__(self, body: GenerateBody, query: Query) -> None:
        self._lead = body.inputs if body.parameters.return_full_text else ""
        self._with_details = body.parameters.details
        self._seed = query.sampling.seed if query.sampling.temperature else None
        self._sent = 0

    def whole(self, generation: Generation) -> object:
        answer: dict[str, Any] = {"generated_text": self._lead + generation.text}
        if self._with_details:
            tokens = [_token(token) for token in generation.tokens]
            answer["details"] = self._details(generation) | {"prefill": [], "tokens": tokens}
        return answer

    def events(self, generation: Generation, token: Token) -> Iterator[object]:
        self._sent += 1
        text = details = None
        if token.finish is not None:
            text = self._lead + generation.text
            if self._with_details:
                details = self._details(generation) | {"input_length": generation.prompt_tokens}
        yield {
            "index": self._sent,
            "token": _token(token),
            "generated_text": text,
            "details": details,
        }

    def _details(self, generation: Generation) -> dict[str, Any]:
        if len(generation.tokens) == generation.max_new_tokens:  # TGI tests the length first
            reason = "length"
        else:
            reason = "eos_token" if generation.tokens[-1].finish is Finish.EOS else "stop_sequence"
        return {
            "finish_reason": reason,
            "generated_tokens": len(generation.tokens),
            "seed": self._seed,
        }


def _token(token: Token) -> dict[str, Any]:
    text = token.raw.decode(errors="replace") if token.special else token.text
    return {"id": token.id, "text": text, "logprob": token.logprob, "special": token.special}


def native_routes(generator: Generator) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    def reply(body: GenerateBody, *, stream: bool) -> Reply:
        query = body.to_query()
        return Reply(generator, query, _Format(body, query), stream=stream)

    @routes.post("/generate")
    async def generate(body: GenerateBody) -> Response:
        return reply(body, stream=False)

    @routes.post("/generate_stream")
    async def generate_stream(body: GenerateBody) -> Response:
        return reply(body, stream=True)

    return routes
