"""MessagePack messages between two of the router's processes, over a private socket pair."""

import asyncio
import logging
import os
import socket
from array import array
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from outrider_router.engine.ipc.messages import Call, IpcMessage, Reply, SerializedError
from outrider_router.errors import SHUTTING_DOWN, RequestError, UnavailableError
from outrider_router.kv_cache.radix_tree import pack

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


def _to_bytes(value: Any) -> Any:
    """For the values that msgspec does not know: token ids, paths and protobuf messages."""
    if isinstance(value, array):
        return value.tobytes()
    return os.fsencode(value) if isinstance(value, Path) else value.SerializeToString()


def _from_bytes(kind: Any, content: bytes) -> Any:
    if kind is array:
        (token_ids := pack([])).frombytes(content)
        return token_ids
    return Path(os.fsdecode(content)) if kind is Path else kind.FromString(content)


_encode = msgspec.msgpack.Encoder(enc_hook=_to_bytes).encode


class Channel:
    """One end of the pair. Messages arrive in order.

    All that is sent in one turn of the event loop leaves in one write, as a step's tokens do.
    """

    def __init__(
        self,
        end: socket.socket,
        incoming: Any,
        on_message: Callable[[Any], None],
        on_call: Callable[[Any], Awaitable[object]],
    ) -> None:
        """`incoming` is the union of the message types that the other end sends."""
        self._end = end
        self._decode = msgspec.msgpack.Decoder(list[incoming | Reply], dec_hook=_from_bytes).decode
        self._calls_and_replies = {Reply, *Call.__subclasses__()}
        self._on_message = on_message
        self._on_call = on_call
        self._loop = asyncio.get_running_loop()
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[IpcMessage | msgspec.Raw] = []
        self._call_ids = count()
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}
        self._replying: set[asyncio.Task[None]] = set()
        self._is_closed = False

    async def run(self) -> None:
        """Until the other end has gone."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._end)
        self._flush()
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(8))
                self._dispatch(self._decode(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._is_closed = True
            self._writer.close()
            for call_id in self._replies:
                self._resolve(call_id, None)

    def send(self, message: IpcMessage) -> None:
        """It is encoded now, so that one that cannot be fails its sender, not the whole write."""
        self.enqueue(msgspec.Raw(_encode(message)))

    def enqueue(self, message: IpcMessage | msgspec.Raw) -> None:
        """As `send`, but cheaper: it is encoded with the rest of the write."""
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(message)

    async def call(self, call: Call, result_type: type[_Result]) -> _Result:
        """Raises the other end's `RequestError`."""
        call.call_id = next(self._call_ids)
        self.send(call)
        future = self._replies[call.call_id] = self._loop.create_future()
        try:
            reply = None if self._is_closed else await future
        finally:
            del self._replies[call.call_id]
        if reply is None:
            raise UnavailableError(SHUTTING_DOWN)
        if reply.failure is not None:
            raise reply.failure.to_error()
        return msgspec.msgpack.decode(reply.result, type=result_type)

    def _flush(self) -> None:
        if self._writer is not None:
            messages, self._unsent = self._unsent, []
            if messages and not self._writer.is_closing():
                frame = _encode(messages)
                self._writer.writelines([len(frame).to_bytes(8), frame])

    def _dispatch(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) not in self._calls_and_replies:  # far cheaper than isinstance
                self._on_message(message)
            elif isinstance(message, Reply):
                self._resolve(message.call_id, message)
            else:
                self._replying.add(task := asyncio.create_task(self._reply(message)))
                task.add_done_callback(self._replying.discard)

    async def _reply(self, call: Call) -> None:
        result, failure = _encode(None), None
        try:
            result = _encode(await self._on_call(call))
        except RequestError as error:
            failure = SerializedError.of(error)
        except Exception as error:
            log.exception("%s failed", type(call).__name__)
            failure = SerializedError.of(UnavailableError(type(error).__name__))
        self.send(Reply(call.call_id, msgspec.Raw(result), failure))

    def _resolve(self, call_id: int, reply: Reply | None) -> None:
        if (future := self._replies.get(call_id)) is not None and not future.done():
            future.set_result(reply)
