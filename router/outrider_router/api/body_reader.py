"""Reading request bodies, within limits on their size and their time."""

import asyncio
import codecs
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, get_type_hints

from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from outrider_router.api.bodies import parse_json
from outrider_router.api.library_overrides import ValidatedRequest
from outrider_router.errors import ClientGoneError, OverloadedError, UnavailableError
from outrider_router.inputs.memory_budgets import BODIES
from outrider_router.inputs.thread_pool import body_bytes

_SMALL_BYTES = 128 << 10  # such a body is validated on the event loop, and never refused as surplus
_LARGE_BYTES = 1 << 20  # larger ones are parsed one at a time, as each takes many times its size
_LARGEST_BODIES_AT_ONCE = 8
_SLOWEST_BYTES_PER_SECOND = 64 << 10
# Programs that use Apache's HttpClient often give their charset as the Content-Encoding.
_PLAIN_ENCODINGS = ("", "identity", "chunked", "utf-8", "utf8")
_ESCAPES = re.compile(  # a backslash, a surrogate pair, or half of one
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2}))", re.I
)


def check_encoding(headers: Headers) -> None:
    """Refuses a body that says it is compressed."""
    for name, value in headers.raw:
        if name in (b"content-encoding", b"transfer-encoding"):
            for encoding in map(str.strip, value.decode("latin-1").lower().split(",")):
                if encoding not in _PLAIN_ENCODINGS:
                    header = name.decode().title()
                    message = f"the body has {header}: {encoding}; send it uncompressed"
                    raise HTTPException(415, message, {"accept-encoding": "identity"})


def _check_headers(headers: Headers) -> None:
    """Refuses a body that says it is anything but plain JSON."""
    check_encoding(headers)
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send the header Content-Type: application/json")


def _why_unreadable(content: bytes, parser_error: ValueError) -> str:
    """A JSON parser blames the first character of what is not UTF-8 text at all."""
    if not content.strip():
        return "the body is empty; send a JSON object"
    if b"\0" in content[:4]:
        return "the body is UTF-16, UTF-32 or binary; send JSON as uncompressed UTF-8"
    try:
        content.decode()
    except UnicodeDecodeError as error:
        return f"the body is not UTF-8 (byte {error.start}); send JSON as uncompressed UTF-8"
    if lone := next((one for one in _ESCAPES.finditer(content) if one["lone"]), None):
        return (
            f"the body has the lone surrogate {lone[0].decode()} (byte {lone.start()}); "
            "a text may have been cut inside a character"
        )
    return f"the body {parser_error}"


async def receive_in_time(
    request: Request, take: Callable[[bytes], None], grace_seconds: float
) -> None:
    """Gives `take` each chunk of the body. A large body earns more time as it arrives."""
    now = asyncio.get_running_loop().time
    begun_at, size = now(), 0
    try:
        async with asyncio.timeout(grace_seconds) as timeout:
            async for chunk in request.stream():
                take(chunk)
                if (size := size + len(chunk)) > _SMALL_BYTES:
                    paced = begun_at + size / _SLOWEST_BYTES_PER_SECOND
                    timeout.reschedule(min(paced, now()) + grace_seconds)
    except TimeoutError:
        raise HTTPException(408, "the body arrives too slowly") from None
    except ClientDisconnect:
        raise ClientGoneError("the client left before its body had arrived") from None
    except asyncio.CancelledError:  # only the end of a drain cancels this
        raise UnavailableError("the server is shutting down") from None


class BodyReader:
    """Reads and parses bodies. Large ones share a budget of memory."""

    def __init__(self, limit_bytes: int, grace_seconds: float) -> None:
        self._limit_bytes = limit_bytes
        self._grace_seconds = grace_seconds
        self._large_parser = ThreadPoolExecutor(1, "large-bodies")

    async def read(self, request: Request, parse: Callable[[bytes], Any]) -> Any:
        _check_headers(request.headers)
        content = bytearray()
        try:
            await receive_in_time(request, partial(self._add, content), self._grace_seconds)
            body_bytes.set(len(content))
            if len(content) <= _SMALL_BYTES:
                return parse(bytes(content))
            threads = self._large_parser if len(content) > _LARGE_BYTES else None
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(threads, lambda: parse(bytes(content)))
        except asyncio.CancelledError:  # as above
            raise UnavailableError("the server is shutting down") from None
        finally:
            BODIES.add(-len(content))

    def _add(self, content: bytearray, chunk: bytes) -> None:
        content += chunk
        BODIES.add(len(chunk))
        if len(content) > self._limit_bytes:
            raise HTTPException(413, f"the body is over {self._limit_bytes} bytes")
        budget = _LARGEST_BODIES_AT_ONCE * self._limit_bytes
        if len(content) > _SMALL_BYTES and BODIES.is_over(budget):
            raise OverloadedError("too many large bodies are arriving at once")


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
                raise HTTPException(400, _why_unreadable(content, error)) from None

        async def handle_json(plain: Request) -> Response:
            request = ValidatedRequest(plain.scope, plain.receive)
            request.validated = await plain.app.state.bodies.read(plain, validate)
            return await handle(request)

        return handle_json
