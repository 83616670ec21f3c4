"""A response of server-sent events."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.types import Send

_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_encode = msgspec.json.Encoder().encode


def _unnamed(events: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % _encode(event) for event in events])


def _named(events: Iterable[Any]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (e["type"].encode(), _encode(e)) for e in events])


class EventStream:
    """Writes server-sent events, and keeps proxies from timing out while none comes."""

    def __init__(
        self, send: Send, keep_alive_seconds: float, *, named: bool, keep_alive_event: object
    ) -> None:
        """See `ResponseFormatter` for the last two."""
        self._send = send
        self._serialize = _named if named else _unnamed
        self._filler = b":\n\n" if keep_alive_event is None else self._serialize([keep_alive_event])
        self._written_at = time.monotonic()
        self._keeping_alive = asyncio.create_task(self._keep_alive(keep_alive_seconds))

    async def open(self, headers: dict[str, str]) -> None:
        raw = [(key.encode(), value.encode()) for key, value in (_HEADERS | headers).items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, events: Iterable[object], *, more: bool = True) -> None:
        body = self._serialize(events)
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def stop_keeping_alive(self) -> None:
        """Call it in any case, and before the last write."""
        self._keeping_alive.cancel()
        del self._keeping_alive  # whose frame holds this

    async def _keep_alive(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(self._written_at + seconds - time.monotonic())
            if time.monotonic() - self._written_at > 0.9 * seconds:
                self._written_at = time.monotonic()
                await self._send(
                    {"type": "http.response.body", "body": self._filler, "more_body": True}
                )
