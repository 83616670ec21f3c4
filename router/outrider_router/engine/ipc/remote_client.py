"""An API worker's end of its channel to the engine core."""

import asyncio
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import NoneType
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.client import Abort, EngineInfo, ModelLocation
from outrider_router.engine.ipc import messages
from outrider_router.engine.ipc.channel import Channel
from outrider_router.engine.lora_registry import AdapterNames
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import OutputSink
from outrider_router.telemetry import metrics
from outrider_runtime.tasks import first_of


class _RemoteAdapters(AdapterNames):
    def __init__(self, model_id: str, info: pb.InfoResponse, channel: Channel) -> None:
        super().__init__(model_id, info)
        self.known: list[str] = []
        self._channel = channel

    @property
    def names(self) -> list[str]:
        return self.known

    async def load(self, name: str, source: str, may_replace: bool) -> None:
        await self._channel.call(messages.LoadAdapter(name, source, may_replace), NoneType)

    async def unload(self, name: str) -> None:
        await self._channel.call(messages.UnloadAdapter(name), NoneType)


class RemoteEngineClient:
    """An `EngineClient` for replicas in another process. It is usable once `engine_info` is."""

    checks_grammars = True

    def __init__(self, end: socket.socket) -> None:
        loop, incoming = asyncio.get_running_loop(), messages.ToWorker | messages.WorkerCall
        self.model: asyncio.Future[ModelLocation] = loop.create_future()
        self.engine_info: asyncio.Future[EngineInfo] = loop.create_future()
        self.is_ready = False
        self._dead: asyncio.Future[None] = loop.create_future()
        self._channel = Channel(end, incoming, self._on_message, self._on_call)
        self._receiving = asyncio.create_task(self._channel.run())
        self._sinks: dict[int, OutputSink] = {}
        self._aborts: dict[int, Abort] = {}
        self._next_id = 0

    @cached_property
    def adapters(self) -> _RemoteAdapters:
        info = self.engine_info.result().info
        return _RemoteAdapters(self.model.result().name, info, self._channel)

    @contextmanager
    def running(
        self, message: EngineRequest, sinks: Sequence[OutputSink], abort: Abort
    ) -> Iterator[None]:
        self._channel.send(messages.AddRequest(request_id := self._next_id, message))
        self._next_id += len(sinks)
        self._sinks.update(enumerate(sinks, request_id))
        self._aborts[request_id] = abort
        try:
            yield
        finally:
            self._channel.send(messages.FinishRequest(request_id))
            del self._aborts[request_id]
            for choice_id in range(request_id, request_id + len(sinks)):
                self._sinks.pop(choice_id, None)

    async def prepare_grammar(self, grammar: str) -> None:
        await self._channel.call(messages.PrepareGrammar(grammar), NoneType)

    async def profile(self, seconds: float) -> list[str]:
        return await self._channel.call(messages.Profile(seconds), list[str])

    async def exposition(self, is_ready: bool) -> bytes:
        return await self._channel.call(messages.RenderMetrics(is_ready), bytes)

    async def run(self, draining: asyncio.Future[Any]) -> None:
        await first_of(self._dead, self._receiving)
        if self._receiving.done():
            self._receiving.result()

    async def close(self) -> None:
        """The channel stays open until the process ends, for the last requests' messages."""

    def report_ready(self) -> None:
        self._channel.send(messages.WorkerReady())

    def _on_message(self, message: messages.ToWorker) -> None:
        if isinstance(message, messages.ChoiceOutput):  # for every token: cheaper than a match
            sink = self._sinks.get(message.choice_id)
            if sink is not None and sink.put(message.output) is not None:
                del self._sinks[message.choice_id]
                self._channel.send(messages.FinishChoice(message.choice_id))
            return
        match message:
            case messages.RequestAborted(request_id, failure):
                if abort := self._aborts.get(request_id):
                    abort(failure.to_error())
            case messages.ModelFound(model):
                self.model.set_result(model)
            case messages.EngineStarted(engine_info):
                self.engine_info.set_result(engine_info)
            case messages.EngineState(is_ready, adapter_names):
                self.is_ready, self.adapters.known = is_ready, adapter_names
            case messages.EngineDead():
                self._dead.set_result(None)

    async def _on_call(self, call: messages.WorkerCall) -> metrics.Snapshot | None:
        return metrics.snapshot() if isinstance(call, messages.CollectMetrics) else None
