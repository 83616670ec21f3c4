"""Reading request bodies, and the rules that both dialects share."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_BODY_BYTES = 16 << 20
MAX_STOPS = 16
MAX_STOP_CHARS = 256

Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Body(BaseModel):
    """Null means unset, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys of the dialect that would change the answer and that we lack, each with the values
    # that change nothing. To ignore any other value would be to answer another question.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        given = {key: value for key, value in fields.items() if value is not None}
        for key, harmless in cls.unsupported.items():
            if key in given and given[key] not in harmless:
                raise ValueError(f"{key} is not supported")
        return given


class _JsonRequest(Request):
    _content: bytes | None = None

    async def body(self) -> bytes:
        if self._content is None:
            media_type = self.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise HTTPException(415, "send the header Content-Type: application/json")
            content = bytearray()
            async for chunk in self.stream():
                content += chunk
                if len(content) > MAX_BODY_BYTES:
                    raise HTTPException(413, f"the body is over {MAX_BODY_BYTES} bytes")
            self._content = bytes(content)
        return self._content

    async def json(self) -> Any:
        # Unlike the standard parser, this one refuses NaN and lone surrogates.
        try:
            return msgspec.json.decode((await self.body()).removeprefix(codecs.BOM_UTF8))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HTTPException(400, f"the body is not valid JSON: {error}") from error


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request.scope, request.receive))

        return handle_json
