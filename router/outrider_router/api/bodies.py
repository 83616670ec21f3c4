"""Reading request bodies, and the rules that hold for all of them."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

from outrider_router.errors import InvalidRequestError

MAX_NESTING = 100
_MAX_VALUES = 200_000


def _bounded(value: dict[str, Any]) -> dict[str, Any]:
    """Templates and grammar compilers recurse."""
    level: list[Any] = [value]
    count = 0
    for _ in range(MAX_NESTING):
        nested = (item for item in level if isinstance(item, dict | list))
        level = []
        for item in nested:
            level += item.values() if isinstance(item, dict) else item
        if (count := count + len(level)) > _MAX_VALUES:
            raise ValueError(f"has over {_MAX_VALUES} values")
        if not level:
            return value
    raise ValueError(f"is nested over {MAX_NESTING} levels deep")


FreeObject = Annotated[dict[str, Any], AfterValidator(_bounded)]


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
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        given = {key: _whole(value) for key, value in fields.items() if value is not None}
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
            limit = self.app.state.payload_limit
            content = bytearray()
            try:
                async for chunk in self.stream():
                    content += chunk
                    if len(content) > limit:
                        raise HTTPException(413, f"the body is over {limit} bytes")
            except asyncio.CancelledError:  # only the end of a drain cancels this
                raise HTTPException(503, "the server is shutting down") from None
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
