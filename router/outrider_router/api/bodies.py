"""Reading request bodies, and the rules that hold for all of them."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, get_type_hints

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from starlette.requests import ClientDisconnect

from outrider_router.errors import ClientGoneError, InvalidRequestError

_MAX_NESTING = 100
_MAX_VALUES = 200_000
_VALIDATED_ON_THE_LOOP_BYTES = 128 << 10


def parse_json(content: bytes | str) -> Any:
    """Within limits, since templates and grammar compilers recurse. Raises `ValueError`."""
    try:  # unlike the standard parser, this one refuses NaN and lone surrogates
        parsed = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    level, count = [parsed], 0
    for _ in range(_MAX_NESTING):
        containers, level = level, []
        for item in containers:
            if isinstance(item, dict):
                level += item.values()
            elif isinstance(item, list) and set(map(type, item)) != {int}:  # token ids are cheap
                level += item
        if (count := count + len(level)) > _MAX_VALUES:
            raise ValueError(f"has over {_MAX_VALUES} values")
        if not level:
            return parsed
    raise ValueError(f"is nested over {_MAX_NESTING} levels deep")


def at_most(field: str, value: int | None, limit: int) -> None:
    """For the limits that flags set."""
    if value is not None and value > limit:
        raise InvalidRequestError(f"{field}: {value} is over this server's limit of {limit}")


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 5.0 is an integer."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )


class Body(BaseModel):
    """Null means unset, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys of the dialect that would change the answer and that we lack, each with the values
    # that change nothing. To ignore any other value would be to answer another question.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if isinstance(fields, cls):
            return fields
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        given = {key: _whole(value) for key, value in fields.items() if value is not None}
        for key, harmless in cls.unsupported.items():
            if key in given and given[key] not in harmless:
                raise ValueError(f"{key} is not supported")
        return given


class _JsonRequest(Request):
    _content: bytes | None = None
    validated: Body | None = None

    async def body(self) -> bytes:
        if self._content is None:
            media_type = self.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise HTTPException(415, "send the header Content-Type: application/json")
            limit = self.app.state.payload_limit
            content = bytearray()
            try:
                async for chunk in self.stream():
                    content += chunk
                    if len(content) > limit:
                        raise HTTPException(413, f"the body is over {limit} bytes")
            except ClientDisconnect:
                raise ClientGoneError from None
            except asyncio.CancelledError:  # only the end of a drain cancels this
                raise HTTPException(503, "the server is shutting down") from None
            self._content = bytes(content)
        return self._content

    async def json(self) -> Any:
        return self.validated


class JsonRoute(APIRoute):
    """Validates the endpoint's `body` before FastAPI would, so that a large one takes a thread."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        adapter = TypeAdapter(get_type_hints(self.endpoint, include_extras=True)["body"])

        def validate(content: bytes) -> Any:
            try:
                return adapter.validate_python(parse_json(content.removeprefix(codecs.BOM_UTF8)))
            except ValidationError as error:
                raise RequestValidationError(error.errors()[:1]) from None
            except ValueError as error:
                raise HTTPException(400, f"the body {error}") from None

        async def handle_json(plain: Request) -> Response:
            request = _JsonRequest(plain.scope, plain.receive)
            content = await request.body()
            if len(content) > _VALIDATED_ON_THE_LOOP_BYTES:
                request.validated = await asyncio.to_thread(validate, content)
            else:
                request.validated = validate(content)
            return await handle(request)

        return handle_json
