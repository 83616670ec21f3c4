"""The life of an engine core that has API workers. They all end together."""

import asyncio
import socket
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.engine import request_limiter
from outrider_router.engine.client import EngineInfo, ModelLocation
from outrider_router.engine.ipc import messages
from outrider_router.engine.ipc.worker_connection import WorkerConnection
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.inputs import memory_budgets
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.response_store.store import StoreServer
from outrider_router.server.args import ApiWorkerArgs, RouterArgs
from outrider_router.server.lifecycle import beat, until_signalled
from outrider_router.server.listener import Listener
from outrider_router.telemetry import metrics
from outrider_runtime.errors import StartupError
from outrider_runtime.gc_freeze import freeze_gc_heap
from outrider_runtime.supervision.child import ProcessSpec
from outrider_runtime.supervision.heartbeat import Beat, Heartbeat
from outrider_runtime.supervision.supervisor import RestartGroup, Supervisor
from outrider_runtime.tasks import all_of, first_of

_SECONDS_TO_SEND_ERRORS = 3


class ApiWorkerManager:
    """Starts and supervises the API workers, which accept connections on the same socket."""

    replica_pool: ReplicaPool  # these two, once the engine has started
    grammars: GrammarChecker

    def __init__(self, args: RouterArgs, listener: Listener, store: StoreServer) -> None:
        self._listener = listener
        self._heartbeat = Heartbeat()
        self._connections: list[WorkerConnection] = []
        self._supervisor = Supervisor(args.config.server.graceful_termination_timeout)
        specs, listen_fd = [], listener.socket.fileno()
        with ExitStack() as inherited:
            counts, budgets = (inherited.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            counts.truncate(request_limiter.BYTES_PER_PROCESS * args.config.worker_count)
            budgets.truncate(memory_budgets.BYTES_PER_PROCESS * args.config.worker_count)
            for number in range(args.config.worker_count):
                core_end, worker_end = socket.socketpair()
                store_end, store_client_end = socket.socketpair()
                store.serve(store_end)
                fds = (
                    inherited.enter_context(worker_end).fileno(),
                    counts.fileno(),
                    budgets.fileno(),
                    inherited.enter_context(store_client_end).fileno(),
                )
                worker = replace(args, listen_fd=listen_fd, worker=ApiWorkerArgs(number, *fds))
                name = f"HTTP worker {number}"
                specs.append(ProcessSpec(name, "outrider_router", worker, [listen_fd, *fds]))
                self._connections.append(WorkerConnection(core_end, self))
            self._supervisor.start(RestartGroup("the HTTP workers", lambda _: specs))

    async def serve(
        self,
        find_model: Awaitable[ModelLocation],
        connect: Callable[[ModelLocation], Awaitable[tuple[ReplicaPool, EngineInfo]]],
        on_ready: Callable[[pb.InfoResponse], None],
    ) -> None:
        """As `http_server.serve`. A worker's death ends it, and the launcher restarts them all."""
        supervisor = self._supervisor
        supervising = asyncio.create_task(asyncio.to_thread(supervisor.run))
        channels = asyncio.gather(*(connection.channel.run() for connection in self._connections))
        beating = asyncio.create_task(beat(self._heartbeat, self._is_ready))
        stopping = until_signalled()
        working = asyncio.create_task(self._work(find_model, connect, on_ready, stopping))
        try:
            await first_of(working, stopping, channels, supervising)
            self._listener.close()
            if stopping.done():
                supervisor.post(supervisor.stop)
            elif channels.done() and not working.done():
                channels.result()  # if it raises nothing, the workers are about to exit
            await first_of(working, supervising)
            if working.done():
                for connection in self._connections if self._is_ready() else ():
                    connection.channel.send(messages.EngineDead())
                supervisor.post(supervisor.stop_within, _SECONDS_TO_SEND_ERRORS)
                await first_of(supervising)
            (working if working.done() else supervising).result()
        finally:
            supervisor.post(supervisor.stop_within, 0)
            for task in (working, beating, channels):
                task.cancel()
            await asyncio.gather(supervising, return_exceptions=True)

    async def _work(
        self,
        find_model: Awaitable[ModelLocation],
        connect: Callable[[ModelLocation], Awaitable[tuple[ReplicaPool, EngineInfo]]],
        on_ready: Callable[[pb.InfoResponse], None],
        stopping: asyncio.Future[Any],
    ) -> None:
        try:
            model = await find_model
            for connection in self._connections:
                connection.channel.send(messages.ModelFound(model))
            replica_pool, engine_info = await connect(model)
            self.replica_pool = replica_pool
            vocabulary = engine_info.grammar_vocabulary
            self.grammars = GrammarChecker(vocabulary, replica_pool.prepare_grammar)
            for connection in self._connections:
                connection.channel.send(messages.EngineStarted(engine_info))
            replica_pool.on_change = self._broadcast_state
            self._broadcast_state()
            freeze_gc_heap()
            try:
                announcing = self._when_ready(partial(on_ready, engine_info.info))
                await all_of([replica_pool.run(stopping), announcing])
            finally:
                await self.grammars.close()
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

    def _broadcast_state(self) -> None:
        state = messages.EngineState(self.replica_pool.is_ready, self.replica_pool.adapters.names)
        for connection in self._connections:
            connection.channel.send(state)

    async def publish_adapters(self) -> None:
        """The client's next request may reach any worker."""
        self._broadcast_state()
        pings = (one.channel.call(messages.Ping(), NoneType) for one in self._connections)
        await asyncio.gather(*pings, return_exceptions=True)  # one may have drained

    async def render_metrics(self, is_ready: bool) -> bytes:
        calls = (
            connection.channel.call(messages.CollectMetrics(), metrics.Snapshot)
            for connection in self._connections
            if connection.ready.is_set()
        )
        snapshots = await asyncio.gather(*calls, return_exceptions=True)  # one may have drained
        others = [snapshot for snapshot in snapshots if isinstance(snapshot, list)]
        return await self.replica_pool.exposition(is_ready, others)
