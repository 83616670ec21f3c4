"""The life of a scheduling process that has workers. They all end together."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

from outrider_router.engine.client import EngineInfo, ModelLocation
from outrider_router.engine.ipc import messages
from outrider_router.engine.ipc.worker_connection import WorkerConnection
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.engine.request_limiter import BYTES_PER_PROCESS
from outrider_router.server.http_server import beat, until_signalled
from outrider_router.server.listener import Listener
from outrider_router.telemetry import metrics
from outrider_runtime.child import Child, Launch
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import settle_memory
from outrider_runtime.heartbeat import Beat, Heartbeat
from outrider_runtime.tasks import all_of, first_of

_SECONDS_TO_SEND_ERRORS = 3


class ApiWorkerManager:
    """Each worker is this very command, and accepts connections on the same socket."""

    def __init__(
        self, count: int, listener: Listener, *, hang_seconds: float, logs_json: bool
    ) -> None:
        self._listener = listener
        self._heartbeat = Heartbeat()  # before the workers inherit its variable
        self._loop = asyncio.get_running_loop()
        self._replica_pool: asyncio.Future[ReplicaPool] = self._loop.create_future()
        self._children: list[Child] = []
        self._ends: list[asyncio.Future[Child]] = []
        self._connections: list[WorkerConnection] = []
        with tempfile.TemporaryFile() as counts:  # as in `RequestLimiter`
            counts.truncate(BYTES_PER_PROCESS * count)
            for index in range(count):
                ours, theirs = socket.socketpair()
                with theirs:
                    fds = [listener.socket.fileno(), theirs.fileno(), counts.fileno()]
                    self._spawn(index, fds, hang_seconds, logs_json)
                self._connections.append(
                    WorkerConnection(ours, self._replica_pool, self._exposition)
                )

    async def serve(
        self,
        find_model: Awaitable[ModelLocation],
        connect: Callable[[ModelLocation], Awaitable[tuple[ReplicaPool, EngineInfo]]],
        on_ready: Callable[[], None],
    ) -> None:
        """As `lifetime.serve`."""
        links = asyncio.gather(*(connection.channel.run() for connection in self._connections))
        beating = asyncio.create_task(beat(self._heartbeat, self._is_ready))
        stopping = until_signalled()
        working = asyncio.create_task(self._work(find_model, connect, on_ready, stopping))
        try:
            await first_of(working, stopping, links, *self._ends)
            if not (stopping.done() or working.done()):
                await self._fail(links)
            self._listener.close()
            if not working.done():
                await self._drain(working)
            if working.done():
                await self._lose()
                working.result()
        finally:
            for task in (working, beating, links):
                task.cancel()
            for child in self._children:
                child.kill()

    async def _work(
        self,
        find_model: Awaitable[ModelLocation],
        connect: Callable[[ModelLocation], Awaitable[tuple[ReplicaPool, EngineInfo]]],
        on_ready: Callable[[], None],
        stopping: asyncio.Future[Any],
    ) -> None:
        try:
            model = await find_model
            for connection in self._connections:
                connection.channel.send(messages.ModelFound(model))
            replica_pool, engine_info = await connect(model)
            self._replica_pool.set_result(replica_pool)
            for connection in self._connections:
                connection.channel.send(messages.EngineStarted(engine_info))
            replica_pool.on_change = self._tell_of_state
            self._tell_of_state()
            settle_memory()
            await all_of([replica_pool.run(stopping), self._when_ready(on_ready)])
        except StartupError:
            self._heartbeat.send(Beat.GIVING_UP)
            raise

    async def _when_ready(self, on_ready: Callable[[], None]) -> None:
        for connection in self._connections:
            await connection.ready.wait()
        self._heartbeat.send(Beat.PROGRESS)
        on_ready()

    def _is_ready(self) -> bool:
        return all(connection.ready.is_set() for connection in self._connections)

    async def _fail(self, links: asyncio.Future[Any]) -> None:
        if links.done():
            links.result()
        await first_of(*self._ends)
        dead = next(end.result() for end in self._ends if end.done())
        raise StartupError(dead.cause_of_death)

    async def _drain(self, working: asyncio.Future[None]) -> None:
        for child in self._children:
            child.process.terminate()
        await first_of(working, asyncio.gather(*self._ends))

    async def _lose(self) -> None:
        if self._is_ready():
            for connection in self._connections:
                connection.channel.send(messages.EngineDead())
        else:
            for child in self._children:
                child.process.terminate()
        await asyncio.wait(self._ends, timeout=_SECONDS_TO_SEND_ERRORS)

    def _tell_of_state(self) -> None:
        replica_pool = self._replica_pool.result()
        for connection in self._connections:
            connection.channel.send(
                messages.EngineState(replica_pool.is_ready, replica_pool.adapters.names)
            )

    async def _exposition(self, is_ready: bool) -> bytes:
        calls = (
            connection.channel.call(messages.CollectMetrics(), metrics.Snapshot)
            for connection in self._connections
            if connection.ready.is_set()
        )
        answers = await asyncio.gather(*calls, return_exceptions=True)  # one may have drained
        others = [answer for answer in answers if isinstance(answer, list)]
        return await self._replica_pool.result().exposition(is_ready, others)

    def _spawn(self, index: int, fds: list[int], hang_seconds: float, logs_json: bool) -> None:
        own = [f"--listen-fd={fds[0]}", "--worker", *map(str, (index, *fds[1:]))]
        arguments, env = [*sys.argv[1:], *own], dict(os.environ)
        launch = Launch(f"HTTP worker {index}", "outrider_router", arguments, env, fds)
        self._ends.append(end := self._loop.create_future())

        def on_end(child: Child) -> None:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(end.set_result, child)

        self._children.append(Child(launch, on_end, hang_seconds=hang_seconds, logs_json=logs_json))
