"""Limits on what a connection may do outside a request's handler, which uvicorn lacks."""

import asyncio
import json
from http import HTTPStatus

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 64 << 10
_TICKS = 4  # in a timeout


class _Guarded(HttpToolsProtocol):
    timeout_seconds: float
    _head_bytes = 0  # since the parser last handed anything on
    _is_in_head = False
    _ticks_without_request = 0
    _unsent_bytes = 0
    _ticks_without_reading = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wind()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            self._refuse(431, f"the headers are over {_MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_head, self._head_bytes, self._ticks_without_request = False, 0, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    def _wind(self) -> None:
        self._timer = self.loop.call_later(self.timeout_seconds / _TICKS, self._tick)

    def _tick(self) -> None:
        """One timer for each connection costs less than one for each read and write."""
        self._wind()
        unsent, before = self.transport.get_write_buffer_size(), self._unsent_bytes
        self._unsent_bytes = unsent
        self._ticks_without_reading = self._ticks_without_reading + 1 if 0 < unsent == before else 0
        is_answering = self.cycle is not None and not self.cycle.response_complete
        is_kept_alive = self.timeout_keep_alive_task is not None
        self._ticks_without_request += not (is_answering or is_kept_alive or unsent)
        if self._ticks_without_reading >= _TICKS:
            self.transport.abort()
        elif self._ticks_without_request >= _TICKS and self._is_in_head:
            self._refuse(408, "the headers arrive too slowly")
        elif self._ticks_without_request >= _TICKS:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        cycle = self.cycle
        is_mid_answer = cycle is not None and cycle.response_started and not cycle.response_complete
        if not (is_mid_answer or self.transport.is_closing()):
            body = json.dumps({"error": message, "error_type": "validation"})
            self.transport.write(
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()


def guarded_protocol(timeout_seconds: float) -> type[asyncio.Protocol]:
    return type("Guarded", (_Guarded,), {"timeout_seconds": timeout_seconds})
