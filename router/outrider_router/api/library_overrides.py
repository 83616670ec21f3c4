"""The one module that relies on uvicorn's and FastAPI's internals, under capped versions.

Most of it is what uvicorn's HTTP protocol lacks: limits on slow clients, ignoring Upgrade, and
HTTP/1.0.
"""

import asyncio
import fcntl
import json
import sys
import termios
from contextlib import AbstractContextManager, nullcontext, suppress
from http import HTTPStatus
from typing import Any

import httptools
import uvicorn
from fastapi import FastAPI, Request
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from outrider_router.telemetry.request_context import CLIENT_LEFT, log_connection_failure

_MAX_HEAD_BYTES = 64 << 10
_TICKS = 4  # in a timeout
_TLS_HANDSHAKE = b"\x16\x03"
_HTTP2_PREFACE = b"PRI * HTTP/2"


class AppWithKey(FastAPI):
    """Its OpenAPI file names the bearer token, so that /docs has an Authorize button."""

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"api_key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"api_key": []}]}


class ValidatedRequest(Request):
    """Hands FastAPI a body that `JsonRoute` has already read and validated."""

    validated: Any = None

    async def body(self) -> bytes:
        return b"{}"  # FastAPI asks for the JSON only of a body that is not empty

    async def json(self) -> Any:
        return self.validated


class HttpServer(uvicorn.Server):
    """It leaves signals to its caller, which sets `stopping` to begin the drain."""

    def __init__(self, http_config: uvicorn.Config) -> None:
        super().__init__(http_config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, to see whether it should stop."""
        while not self.stopping.is_set():
            await self.on_tick(0)  # renews the Date header
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), 1)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn's handler would cut streams off with no last event


class Delivery:
    """Whether a connection's responses have been sent. Requests find it in `scope["state"]`.

    uvicorn's `send` returns once a response is in the transport's buffer, however large it is.
    """

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        self.is_awaited = False
        self.failure: str | None = None  # why the connection ended with a response unsent

    @property
    def is_pending(self) -> bool:
        return self.failure is None and self._transport.get_write_buffer_size() > 0

    async def wait(self) -> None:
        """Until the kernel has all that was written, or the connection has ended."""
        self.is_awaited = True
        try:
            self._transport.set_write_buffer_limits(0)  # writing pauses until the buffer is empty
            await self._flow.drain()
        except asyncio.CancelledError:  # only the end of a drain cancels this
            self.failure = "the server is shutting down"
        self.is_awaited = False
        if not self._transport.is_closing():
            self._transport.set_write_buffer_limits()


class _GuardedProtocol(HttpToolsProtocol):
    """One connection. It is closed if its client sends or reads too slowly."""

    timeout_seconds: float
    _head_bytes = 0  # since the parser last handed anything on
    _is_in_head = False
    _ticks_without_request = 0
    _unsent_bytes = 0
    _ticks_without_reading = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._delivery = Delivery(transport, self.flow)
        self.app_state = {"delivery": self._delivery}
        self._schedule_tick()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._unset_keepalive_if_required()  # uvicorn leaves it running after an error
        if self.flow.write_paused:
            self._delivery.failure = self._delivery.failure or CLIENT_LEFT
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse(400, "the request is for a proxy, and this is none")
                    return
                data = self._restart_without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._refuse(*_why_not_http(data))
                return
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse(431, f"the headers are over {_MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_in_head, self._head_bytes, self._ticks_without_request = False, 0, 0
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            _send_without_chunks(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_in_head:  # as a request with Upgrade still is
            super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        """uvicorn's timer starts when a response is written, maybe long before it is read."""
        if self._count_unsent() and self._ticks_without_reading < _TICKS:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def _restart_without_upgrade(self) -> bytes:
        """The request's head, for a new parser to read again.

        A server may ignore Upgrade, but httptools takes the body of such a request for the new
        protocol's first bytes, and has no option not to.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"\r\n"])

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _count_unsent(self) -> int:
        """The bytes that the client has not taken, ours and the kernel's.

        Ours alone stand still while a slow client reads a third of the kernel's megabytes.
        """
        descriptor = self.transport.get_extra_info("socket").fileno()
        in_kernel = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
        return self.transport.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)

    def _schedule_tick(self) -> None:
        self._timer = self.loop.call_later(self.timeout_seconds / _TICKS, self._tick)

    def _tick(self) -> None:
        """One timer for each connection costs less than one for each read and write."""
        self._schedule_tick()
        unsent, before = self._count_unsent(), self._unsent_bytes
        self._unsent_bytes = unsent
        self._ticks_without_reading = self._ticks_without_reading + 1 if 0 < unsent == before else 0
        is_buffering = self.transport.get_write_buffer_size() > 0
        is_kept_alive = self.timeout_keep_alive_task is not None
        self._ticks_without_request += not (self._is_responding or is_kept_alive or is_buffering)
        if self._ticks_without_reading >= _TICKS and is_buffering:
            seconds = self.timeout_seconds
            self._report(None, f"the client has read nothing for {seconds} s (--client-timeout)")
            self.transport.abort()
        elif self._ticks_without_request >= _TICKS and self._is_in_head:
            self._refuse(408, "the headers arrive too slowly")
        elif self._ticks_without_request >= _TICKS:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        self._report(status, message)
        if not (self._is_responding and self.cycle.response_started):
            body = json.dumps({"error": message, "error_type": "validation"})
            self.transport.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()

    def _report(self, status: int | None, cause: str) -> None:
        """In the open request's line of the log, or else in a line of its own."""
        if self._is_responding or self._delivery.is_awaited:
            self._delivery.failure = cause
        else:
            log_connection_failure(status, cause)


def _why_not_http(data: bytes) -> tuple[int, str]:
    if data.startswith(_TLS_HANDSHAKE):
        return 400, "the client speaks TLS, and this server does not; use http://, not https://"
    if data.startswith(_HTTP2_PREFACE):
        return 505, "the client speaks HTTP/2, and this server does not; use HTTP/1.1"
    return 400, "the request is not valid HTTP"


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunked encoding: a stream ends with its connection."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        await cycle.flow.drain()  # so that no other write comes between the next two lines
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_it_is  # type: ignore[method-assign]


def guarded_protocol(timeout_seconds: float) -> type[asyncio.Protocol]:
    return type("GuardedProtocol", (_GuardedProtocol,), {"timeout_seconds": timeout_seconds})
