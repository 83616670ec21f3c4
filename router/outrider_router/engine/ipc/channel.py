"""Calls between two of the router's processes, over a pair of sockets that only they hold."""

import asyncio
import inspect
import logging
import pickle
import socket
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

from outrider_router.errors import RequestError, UnavailableError

_Message = tuple[str, tuple[Any, ...]]

log = logging.getLogger(__name__)


class Channel:
    """It calls the methods of the other side's handler, in order.

    All that is sent in one turn of the event loop leaves in one write, as a step's tokens do.
    """

    def __init__(self, end: socket.socket, handler: object) -> None:
        self._end = end
        self._handler = handler
        self._loop = asyncio.get_running_loop()
        self._writer: asyncio.StreamWriter | None = None
        self._unsent: list[_Message] = []
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._is_closed = False

    def stand_in(self, protocol: type) -> Any:
        """For the other side's handler. Only its coroutines answer."""
        methods = {
            name: partial(self._call if inspect.iscoroutinefunction(own) else self._send, name)
            for name, own in inspect.getmembers(protocol, inspect.isfunction)
            if not name.startswith("_")
        }
        return SimpleNamespace(**methods)

    async def run(self) -> None:
        """Until the other side has gone."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._end)
        self._flush()
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(8))
                self._take(pickle.loads(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        finally:
            self._is_closed = True
            self._writer.close()
            for number in self._answers:
                self._settle(number, None, _gone())

    def _send(self, method: str, *arguments: object) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append((method, arguments))

    async def _call(self, method: str, *arguments: object) -> Any:
        """Its `RequestError` is raised here."""
        if self._is_closed:
            raise _gone()
        answer = self._answers[number := next(self._numbers)] = self._loop.create_future()
        self._send("?", number, method, arguments)
        try:
            return await answer
        finally:
            del self._answers[number]

    def _flush(self) -> None:
        if self._writer is not None:
            messages, self._unsent = self._unsent, []
            if messages and not self._writer.is_closing():
                frame = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
                self._writer.writelines([len(frame).to_bytes(8), frame])

    def _take(self, messages: list[_Message]) -> None:
        for method, arguments in messages:
            if method == "?":
                self._answering.add(task := asyncio.create_task(self._answer(*arguments)))
                task.add_done_callback(self._answering.discard)
            elif method == "!":
                self._settle(*arguments)
            else:
                getattr(self._handler, method)(*arguments)

    async def _answer(self, number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self._send("!", number, await getattr(self._handler, method)(*arguments), None)
        except RequestError as error:
            self._send("!", number, None, error)
        except Exception as error:
            log.exception("%s failed", method)
            self._send("!", number, None, UnavailableError(type(error).__name__))

    def _settle(self, number: int, result: object, error: RequestError | None) -> None:
        if (answer := self._answers.get(number)) is not None and not answer.done():
            answer.set_result(result) if error is None else answer.set_exception(error)


def _gone() -> RequestError:
    return UnavailableError("the server is shutting down")
