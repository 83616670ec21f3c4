"""The life of a scheduling process that has workers. They all end together."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import click

from outrider_router.engine.ipc.worker_connection import Desk
from outrider_router.engine.replica_pool import Fleet
from outrider_router.engine.request_limiter import BYTES_PER_PROCESS
from outrider_router.server.builder import Facts, Model
from outrider_router.server.http_server import beat, until_signalled
from outrider_router.server.listener import Listener
from outrider_runtime.child import Child, Launch
from outrider_runtime.gc_freeze import settle_memory
from outrider_runtime.heartbeat import Beat, Heartbeat
from outrider_runtime.tasks import all_of, first_of

_SECONDS_TO_SEND_ERRORS = 3


class Crew:
    """Each worker is this very command, and accepts connections on the same socket."""

    def __init__(
        self, count: int, listener: Listener, *, hang_seconds: float, logs_json: bool
    ) -> None:
        self._listener = listener
        self._heartbeat = Heartbeat()  # before the workers inherit its variable
        self._loop = asyncio.get_running_loop()
        self._fleet: asyncio.Future[Fleet] = self._loop.create_future()
        self._children: list[Child] = []
        self._ends: list[asyncio.Future[Child]] = []
        self._desks: list[Desk] = []
        with tempfile.TemporaryFile() as counts:  # as in `OpenRequests`
            counts.truncate(BYTES_PER_PROCESS * count)
            for index in range(count):
                ours, theirs = socket.socketpair()
                with theirs:
                    fds = [listener.socket.fileno(), theirs.fileno(), counts.fileno()]
                    self._spawn(index, fds, hang_seconds, logs_json)
                self._desks.append(Desk(ours, self._fleet, self._exposition))

    async def serve(
        self,
        find_model: Awaitable[Model],
        connect: Callable[[Model], Awaitable[tuple[Fleet, Facts]]],
        on_ready: Callable[[], None],
    ) -> None:
        """As `lifetime.serve`."""
        links = asyncio.gather(*(desk.link.run() for desk in self._desks))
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
        find_model: Awaitable[Model],
        connect: Callable[[Model], Awaitable[tuple[Fleet, Facts]]],
        on_ready: Callable[[], None],
        stopping: asyncio.Future[Any],
    ) -> None:
        try:
            model = await find_model
            for desk in self._desks:
                desk.worker.take_model(model)
            fleet, facts = await connect(model)
            self._fleet.set_result(fleet)
            for desk in self._desks:
                desk.worker.take_facts(facts)
            fleet.on_change = self._tell_of_state
            self._tell_of_state()
            settle_memory()
            await all_of([fleet.run(stopping), self._when_ready(on_ready)])
        except click.ClickException:
            self._heartbeat.send(Beat.GIVING_UP)
            raise

    async def _when_ready(self, on_ready: Callable[[], None]) -> None:
        for desk in self._desks:
            await desk.ready.wait()
        self._heartbeat.send(Beat.PROGRESS)
        on_ready()

    def _is_ready(self) -> bool:
        return all(desk.ready.is_set() for desk in self._desks)

    async def _fail(self, links: asyncio.Future[Any]) -> None:
        if links.done():
            links.result()
        await first_of(*self._ends)
        dead = next(end.result() for end in self._ends if end.done())
        raise click.ClickException(dead.cause_of_death)

    async def _drain(self, working: asyncio.Future[None]) -> None:
        for child in self._children:
            child.process.terminate()
        await first_of(working, asyncio.gather(*self._ends))

    async def _lose(self) -> None:
        if self._is_ready():
            for desk in self._desks:
                desk.worker.lose()
        else:
            for child in self._children:
                child.process.terminate()
        await asyncio.wait(self._ends, timeout=_SECONDS_TO_SEND_ERRORS)

    def _tell_of_state(self) -> None:
        fleet = self._fleet.result()
        for desk in self._desks:
            desk.worker.take_state(fleet.is_ready, fleet.adapters.names)

    async def _exposition(self, is_ready: bool) -> bytes:
        calls = (desk.worker.collect() for desk in self._desks if desk.ready.is_set())
        answers = await asyncio.gather(*calls, return_exceptions=True)  # one may have drained
        others = [answer for answer in answers if isinstance(answer, list)]
        return await self._fleet.result().exposition(is_ready, others)

    def _spawn(self, index: int, fds: list[int], hang_seconds: float, logs_json: bool) -> None:
        own = [f"--listen-fd={fds[0]}", "--worker", *map(str, (index, *fds[1:]))]
        arguments, env = [*sys.argv[1:], *own], dict(os.environ)
        launch = Launch(f"HTTP worker {index}", "outrider_router", arguments, env, fds)
        self._ends.append(end := self._loop.create_future())

        def on_end(child: Child) -> None:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(end.set_result, child)

        self._children.append(Child(launch, on_end, hang_seconds=hang_seconds, logs_json=logs_json))
