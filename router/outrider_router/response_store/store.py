"""The store's calls, and the two ways to make them: in this process, or from an API worker."""

import asyncio
import logging
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import NoneType
from typing import Any, Protocol, Self

from outrider_router.engine.ipc.channel import Channel
from outrider_router.engine.ipc.messages import Call
from outrider_router.errors import GenerationError
from outrider_router.response_store.database import (
    ResponseDatabase,
    StoredConversation,
    StoredResponse,
)
from outrider_runtime.config import ServerConfig

_SECONDS_BETWEEN_EVICTIONS = 60

log = logging.getLogger(__name__)


class StoreCall(Call):
    """A method of `ResponseDatabase`. Its arguments cross a process as plain data."""

    method: str
    arguments: tuple[Any, ...] = ()
    response: StoredResponse | None = None  # the one argument of `put`


class _Caller(Protocol):
    async def call(self, call: StoreCall, result_type: Any) -> Any: ...


class ResponseStore:
    """`ResponseDatabase`, for an event loop in any of the router's processes."""

    def __init__(self, caller: _Caller) -> None:
        self._caller = caller

    async def put(self, response: StoredResponse) -> bool:
        return bool(await self._caller.call(StoreCall("put", response=response), bool))

    async def get(self, response_id: str) -> bytes | None:
        call = StoreCall("get", (response_id,))
        body: bytes | None = await self._caller.call(call, bytes | None)
        return body

    async def conversation(self, response_id: str) -> StoredConversation | None:
        call = StoreCall("conversation", (response_id,))
        found: StoredConversation | None = await self._caller.call(call, StoredConversation | None)
        return found

    async def items(self, item_ids: list[str], max_bytes: int) -> list[bytes | None]:
        call = StoreCall("items", (item_ids, max_bytes))
        return list(await self._caller.call(call, list[bytes | None]))

    async def delete(self, response_id: str) -> bool:
        return bool(await self._caller.call(StoreCall("delete", (response_id,)), bool))


class StoreServer:
    """Owns the database, and runs each call on one thread. A router has one."""

    def __init__(self, config: ServerConfig) -> None:
        """Raises `StartupError`."""
        self._database = ResponseDatabase(
            config.state_dir, config.responses_max_bytes, config.responses_max_age
        )
        self._thread = ThreadPoolExecutor(1, "response-store")
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks.append(asyncio.create_task(self._evict_regularly()))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
        self._thread.shutdown()

    def serve(self, end: socket.socket) -> None:
        """Answers one API worker. On a socket of its own, a large call does not delay tokens."""
        channel = Channel(end, StoreCall, lambda _: None, self.call)
        self._tasks.append(asyncio.create_task(channel.run()))

    async def call(self, call: StoreCall, result_type: Any = None) -> Any:
        method = getattr(self._database, call.method)
        arguments = call.arguments if call.response is None else (call.response,)
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, method, *arguments)
        except sqlite3.Error as error:
            log.error("the store of responses has failed: %s", error)
            raise GenerationError(f"the store of responses has failed: {error}") from None

    async def _evict_regularly(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_EVICTIONS)
            with suppress(GenerationError):  # it has been logged
                await self.call(StoreCall("evict"))


class StoreConnection:
    """An API worker's end of its socket to the `StoreServer`."""

    def __init__(self, end: socket.socket) -> None:
        self._channel = Channel(end, NoneType, lambda _: None, lambda _: asyncio.sleep(0))
        self._receiving = asyncio.create_task(self._channel.run())

    async def call(self, call: StoreCall, result_type: Any) -> Any:
        return await self._channel.call(call, result_type)
