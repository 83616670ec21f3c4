"""A worker's side: the replicas, as seen through the link to the scheduling process."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.client import Abort
from outrider_router.engine.ipc.channel import Channel
from outrider_router.engine.ipc.messages import EngineCore, Worker
from outrider_router.engine.lora_registry import AdapterNames
from outrider_router.errors import RequestError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import EngineCoreOutput, OutputSink
from outrider_router.server.builder import EngineInfo, ModelLocation
from outrider_router.telemetry import metrics
from outrider_runtime.tasks import first_of


class _RemoteAdapters(AdapterNames):
    def __init__(self, model_id: str, info: pb.InfoResponse, engine_core: EngineCore) -> None:
        super().__init__(model_id, info)
        self.known: list[str] = []
        self._engine_core = engine_core

    @property
    def names(self) -> list[str]:
        return self.known

    async def load(self, name: str, source: str, may_replace: bool) -> None:
        await self._engine_core.load_adapter(name, source, may_replace)

    async def unload(self, name: str) -> None:
        await self._engine_core.unload_adapter(name)


class RemoteEngineClient(Worker):
    """A `Backend`, once there are `engine_info`."""

    def __init__(self, end: socket.socket) -> None:
        loop, link = asyncio.get_running_loop(), Channel(end, self)
        self.model: asyncio.Future[ModelLocation] = loop.create_future()
        self.engine_info: asyncio.Future[EngineInfo] = loop.create_future()
        self.is_ready = False
        self._lost: asyncio.Future[None] = loop.create_future()
        self._engine_core: EngineCore = link.stand_in(EngineCore)
        self._linked = asyncio.create_task(link.run())
        self._sinks: dict[int, OutputSink] = {}
        self._aborts: dict[int, Abort] = {}
        self._next_number = 0

    @cached_property
    def adapters(self) -> _RemoteAdapters:
        return _RemoteAdapters(
            self.model.result().name, self.engine_info.result().info, self._engine_core
        )

    @contextmanager
    def running(
        self, order: EngineRequest, sinks: Sequence[OutputSink], abort: Abort
    ) -> Iterator[None]:
        first = self._next_number
        self._next_number += len(sinks)
        self._sinks.update(enumerate(sinks, first))
        self._aborts[first] = abort
        self._engine_core.start(first, order)
        try:
            yield
        finally:
            self._engine_core.end(first)
            del self._aborts[first]
            for number in range(first, first + len(sinks)):
                self._sinks.pop(number, None)

    async def prepare_grammar(self, grammar: str) -> None:
        await self._engine_core.prepare_grammar(grammar)

    async def profile(self, seconds: float) -> list[str]:
        return await self._engine_core.profile(seconds)

    async def exposition(self, is_ready: bool) -> bytes:
        return await self._engine_core.exposition(is_ready)

    async def until_lost(self, _: asyncio.Future[Any]) -> None:
        await first_of(self._lost, self._linked)
        if self._linked.done():
            self._linked.result()

    def tell_of_readiness(self) -> None:
        self._engine_core.note_ready()

    # The scheduling process calls the rest.

    def take_model(self, model: ModelLocation) -> None:
        self.model.set_result(model)

    def take_engine_info(self, engine_info: EngineInfo) -> None:
        self.engine_info.set_result(engine_info)

    def take_state(self, is_ready: bool, adapter_names: list[str]) -> None:
        self.is_ready, self.adapters.known = is_ready, adapter_names

    def lose(self) -> None:
        self._lost.set_result(None)

    async def collect(self) -> metrics.Families:
        return metrics.collect()

    def put(self, number: int, output: EngineCoreOutput) -> None:
        if (sink := self._sinks.get(number)) and sink.put(output) is not None:
            del self._sinks[number]
            self._engine_core.cancel(number)

    def abort(self, first: int, error: RequestError) -> None:
        if abort := self._aborts.get(first):
            abort(error)
