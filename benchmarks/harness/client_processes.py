"""Spreads a workload's clients over processes, since one cannot read a fast server's streams."""

import asyncio
import gc
import multiprocessing
import signal
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.sharedctypes import Synchronized
from typing import Any, NamedTuple

import aiohttp
import click
import uvloop

from harness.client import Timing, open_session, stream

_PROCESSES = multiprocessing.get_context("spawn")

Send = Callable[[aiohttp.ClientSession, str, bytes], Awaitable[Timing]]


class Run(NamedTuple):
    """Times are `perf_counter`'s, which is one clock for all of a host's processes."""

    started_at: float
    ended_at: float
    timings: dict[int, list[Timing]]  # by the client's index


class _Job(NamedTuple):
    url: str
    clients: Sequence[Sequence[bytes]]
    first_clients: range  # the process starts with these
    send: Send


class ClientProcesses:
    """A client sends its bodies in turn. When it ends, its process takes the next that waits."""

    def __init__(self, pipes: Sequence[Connection], next_client: "Synchronized[int]") -> None:
        self._pipes, self._next_client = pipes, next_client

    def prepare(
        self, url: str, clients: Sequence[Sequence[bytes]], concurrency: int, send: Send = stream
    ) -> None:
        """Returns once every process has the bodies, and waits only for `run`."""
        self._next_client.value = concurrency = min(concurrency, len(clients))
        for number, pipe in enumerate(self._pipes):
            pipe.send(_Job(url, clients, range(number, concurrency, len(self._pipes)), send))
        self._replies()

    def run(self) -> Run:
        """From the first process's start to the last one's end."""
        for pipe in self._pipes:
            pipe.send(None)
        runs = [run for run in self._replies() if run.timings]
        return Run(
            min(run.started_at for run in runs),
            max(run.ended_at for run in runs),
            dict(sorted(item for run in runs for item in run.timings.items())),
        )

    def _replies(self) -> list[Any]:
        replies, waiting = [], list(self._pipes)
        while waiting:
            ready = wait(waiting)
            for pipe in [pipe for pipe in waiting if pipe in ready]:
                waiting.remove(pipe)
                try:
                    replies.append(reply := pipe.recv())
                except (EOFError, ConnectionError):
                    raise click.ClickException("a client process has died") from None
                if isinstance(reply, str):
                    raise click.ClickException(reply)
        return replies


@contextmanager
def client_processes(count: int) -> Iterator[ClientProcesses]:
    next_client, pipes = _PROCESSES.Value("q", 0), []
    with ExitStack() as stack:
        for _ in range(count):
            ours, theirs = _PROCESSES.Pipe()
            with theirs:
                process = _PROCESSES.Process(target=_serve, args=(theirs, next_client))
                process.start()
            stack.callback(process.kill)
            pipes.append(ours)
        yield ClientProcesses(pipes, next_client)


def _serve(pipe: Connection, next_client: "Synchronized[int]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    gc.freeze()  # collecting what the imports made would look like a pause of the server
    with suppress(EOFError, BrokenPipeError):  # the parent has gone
        while True:
            job = pipe.recv()
            try:
                pipe.send(uvloop.run(_run(job, pipe, next_client)))
            except click.ClickException as error:
                pipe.send(error.message)
            except aiohttp.ClientError as error:
                pipe.send(f"{job.url}: {error}")


async def _run(job: _Job, pipe: Connection, next_client: "Synchronized[int]") -> Run:
    timings: dict[int, list[Timing]] = {}

    async def send_from(index: int) -> None:
        while index < len(job.clients):
            timings[index] = [await job.send(session, job.url, body) for body in job.clients[index]]
            with next_client.get_lock():
                index = next_client.value
                next_client.value += 1

    async with open_session() as session:
        pipe.send(None)
        pipe.recv()  # the common start
        started_at = time.perf_counter()
        await asyncio.gather(*map(send_from, job.first_clients))
        return Run(started_at, time.perf_counter(), timings)
