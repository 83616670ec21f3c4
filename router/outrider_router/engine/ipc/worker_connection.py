"""The engine core's end of its channel to one API worker."""

import asyncio
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from outrider_router.engine.ipc import messages
from outrider_router.engine.ipc.channel import Channel
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.errors import RequestError
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.scheduler.request import Request


@dataclass(slots=True)
class _RemoteSink:
    channel: Channel
    choice_id: int
    end_ids: frozenset[int]

    def put(self, output: EngineCoreOutput) -> int | None:
        """EOS ends the request here. Only the worker sees a stop string, and then it says so."""
        self.channel.enqueue(messages.ChoiceOutput(self.choice_id, output))
        if self.end_ids.isdisjoint(output.token_ids):
            return None
        return 1 + [token_id in self.end_ids for token_id in output.token_ids].index(True)


class EngineCore(Protocol):
    """What the connections of all workers share. They use it only once the engine has started."""

    replica_pool: ReplicaPool
    grammars: GrammarChecker

    async def render_metrics(self, is_ready: bool) -> bytes: ...

    async def publish_adapters(self) -> None:
        """Returns once every worker knows their names."""


class WorkerConnection:
    """Does on the replica pool what one worker's messages ask for."""

    def __init__(self, end: socket.socket, core: EngineCore) -> None:
        incoming = messages.ToCore | messages.CoreCall
        self.channel = Channel(end, incoming, self._on_message, self._on_call)
        self.ready = asyncio.Event()
        self._core = core
        self._requests: dict[int, ExitStack] = {}
        self._choices: dict[int, Request] = {}

    def _on_message(self, message: messages.ToCore) -> None:
        match message:
            case messages.AddRequest(request_id, request):
                self._add_request(request_id, request)
            case messages.FinishChoice(choice_id):
                self._core.replica_pool.cancel(self._choices[choice_id])
            case messages.FinishRequest(request_id):
                self._requests.pop(request_id).close()
            case messages.WorkerReady():
                self.ready.set()

    async def _on_call(self, call: messages.CoreCall) -> object:
        replica_pool = self._core.replica_pool
        match call:
            case messages.Profile():
                return await replica_pool.profile(call.seconds)
            case messages.RenderMetrics():
                return await self._core.render_metrics(call.is_ready)
            case messages.PrepareGrammar():
                await self._core.grammars.check(call.grammar)
            case messages.LoadAdapter():
                await replica_pool.adapters.load(call.name, call.source, call.may_replace)
                await self._core.publish_adapters()
            case messages.UnloadAdapter():
                await replica_pool.adapters.unload(call.name)
                await self._core.publish_adapters()
        return None

    def _add_request(self, request_id: int, request: EngineRequest) -> None:
        def abort(error: RequestError) -> None:
            self.channel.send(
                messages.RequestAborted(request_id, messages.SerializedError.of(error))
            )

        count = sum(len(prompt.samplings) for prompt in request.prompts)
        sinks = [_RemoteSink(self.channel, request_id + i, request.end_ids) for i in range(count)]
        stack = self._requests[request_id] = ExitStack()
        try:
            choices = stack.enter_context(self._core.replica_pool.running(request, sinks, abort))
        except RequestError as error:  # its adapter has just been unloaded
            return abort(error)
        for choice_id, choice in enumerate(choices, request_id):
            self._choices[choice_id] = choice
            stack.callback(self._choices.pop, choice_id)
        return None
