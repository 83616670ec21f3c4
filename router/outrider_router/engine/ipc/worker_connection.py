"""The scheduling process's side of one worker's link."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Set
from contextlib import ExitStack
from functools import partial

from outrider_router.engine.ipc.channel import Channel
from outrider_router.engine.ipc.messages import EngineCore, Worker
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.errors import RequestError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.request import Request


class _RemoteSink:
    def __init__(self, worker: Worker, number: int, end_ids: Set[int]) -> None:
        self._worker = worker
        self._number = number
        self._end_ids = end_ids

    def put(self, output: EngineCoreOutput) -> int | None:
        """Only the worker sees a stop string, and then it cancels."""
        self._worker.put(self._number, output)
        if self._end_ids.isdisjoint(output.token_ids):
            return None
        return 1 + [token_id in self._end_ids for token_id in output.token_ids].index(True)


class WorkerConnection(EngineCore):
    def __init__(
        self,
        end: socket.socket,
        replica_pool: asyncio.Future[ReplicaPool],
        exposition: Callable[[bool], Awaitable[bytes]],
    ) -> None:
        self.link = Channel(end, self)
        self.worker: Worker = self.link.stand_in(Worker)
        self.ready = asyncio.Event()
        self._coming_replica_pool = replica_pool
        self._exposition = exposition
        self._orders: dict[int, ExitStack] = {}
        self._requests: dict[int, Request] = {}

    @property
    def _replica_pool(self) -> ReplicaPool:
        return self._coming_replica_pool.result()

    def note_ready(self) -> None:
        self.ready.set()

    def start(self, first: int, order: EngineRequest) -> None:
        count = sum(len(prompt.samplings) for prompt in order.prompts)
        sinks = [_RemoteSink(self.worker, first + index, order.end_ids) for index in range(count)]
        abort = partial(self.worker.abort, first)
        held = self._orders[first] = ExitStack()
        try:
            requests = held.enter_context(self._replica_pool.running(order, sinks, abort))
        except RequestError as error:  # its adapter has just been unloaded
            return abort(error)
        for number, request in enumerate(requests, first):
            self._requests[number] = request
            held.callback(self._requests.pop, number)
        return None

    def cancel(self, number: int) -> None:
        self._replica_pool.cancel(self._requests[number])

    def end(self, first: int) -> None:
        self._orders.pop(first).close()

    async def prepare_grammar(self, grammar: str) -> None:
        await self._replica_pool.prepare_grammar(grammar)

    async def profile(self, seconds: float) -> list[str]:
        return await self._replica_pool.profile(seconds)

    async def exposition(self, is_ready: bool) -> bytes:
        return await self._exposition(is_ready)

    async def load_adapter(self, name: str, source: str, may_replace: bool) -> None:
        await self._replica_pool.adapters.load(name, source, may_replace)
        self._replica_pool.on_change()

    async def unload_adapter(self, name: str) -> None:
        await self._replica_pool.adapters.unload(name)
        self._replica_pool.on_change()
