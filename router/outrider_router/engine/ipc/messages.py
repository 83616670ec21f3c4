"""The messages between an API worker and the engine core. Each is tagged with its class's name.

A worker numbers its choices consecutively, and a request has its first choice's number.
"""

from typing import Self

import msgspec

from outrider_router import errors
from outrider_router.engine.client import EngineInfo, ModelLocation
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import EngineCoreOutput


class IpcMessage(msgspec.Struct, tag=True, array_like=True, gc=False):
    """The base of all messages."""


class Call(IpcMessage, kw_only=True):
    """A message that gets a `Reply`. The channel sets its id."""

    call_id: int = 0


class SerializedError(msgspec.Struct):
    """A `RequestError`, as data."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.RequestError) -> Self:
        return cls(type(error).__name__, str(error))

    def to_error(self) -> errors.RequestError:
        kind: type[errors.RequestError] = getattr(errors, self.kind)
        return kind(self.message)


class Reply(IpcMessage):
    """The end of a `Call`. Its caller knows the type of the result."""

    call_id: int
    result: msgspec.Raw
    failure: SerializedError | None


class WorkerReady(IpcMessage):
    """The worker accepts requests."""


class AddRequest(IpcMessage):
    """Schedule its choices."""

    request_id: int
    request: EngineRequest


class FinishChoice(IpcMessage):
    """The worker has seen its end, such as a stop string."""

    choice_id: int


class FinishRequest(IpcMessage):
    """Stop those of its choices that still run, and forget it."""

    request_id: int


class PrepareGrammar(Call):
    """Refuse it if it does not compile, or else have the shards compile it."""

    grammar: str


class Profile(Call):
    """Replied to with the path of each shard's trace."""

    seconds: float


class RenderMetrics(Call):
    """Replied to with the text of /metrics, summed over all processes."""

    is_ready: bool


class LoadAdapter(Call):
    """Load a LoRA adapter on every replica."""

    name: str
    source: str
    may_replace: bool


class UnloadAdapter(Call):
    """Unload a LoRA adapter."""

    name: str


class ModelFound(IpcMessage):
    """The first message to a worker: it can load the tokenizer."""

    model: ModelLocation


class EngineStarted(IpcMessage):
    """The shards have warmed up. A worker sends nothing before this."""

    engine_info: EngineInfo


class EngineState(IpcMessage):
    """Sent at the start, and at each change."""

    is_ready: bool
    adapter_names: list[str]


class EngineDead(IpcMessage):
    """No replica will come back."""


class ChoiceOutput(IpcMessage):
    """The scheduler's record for one choice."""

    choice_id: int
    output: EngineCoreOutput


class RequestAborted(IpcMessage):
    """The engine core has ended all of a request's choices."""

    request_id: int
    failure: SerializedError


class CollectMetrics(Call):
    """Replied to with the worker's `metrics.Snapshot`."""


class Ping(Call):
    """Its reply shows that the worker has acted on all earlier messages."""


WorkerCall = CollectMetrics | Ping
CoreCall = PrepareGrammar | Profile | RenderMetrics | LoadAdapter | UnloadAdapter
ToCore = WorkerReady | AddRequest | FinishChoice | FinishRequest
ToWorker = ModelFound | EngineStarted | EngineState | EngineDead | ChoiceOutput | RequestAborted
