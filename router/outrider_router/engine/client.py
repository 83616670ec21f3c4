"""What `AsyncEngine` needs of the replicas, in their process or in another."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.lora_registry import AdapterNames
from outrider_router.errors import RequestError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import OutputSink
from outrider_router.shard_client.limits import Limits

Abort = Callable[[RequestError], None]


class ModelLocation(NamedTuple):
    """Where a model's tokenizer and configs are, and what it is served as."""

    folder: Path
    name: str
    commit: str | None = None


class EngineInfo(NamedTuple):
    """What is known once the shards have warmed up."""

    info: pb.InfoResponse
    warmup: pb.WarmupRequest
    limits: Limits

    @property
    def grammar_vocabulary(self) -> pb.GrammarVocabulary | None:
        """None if grammars are off."""
        has_grammars = self.warmup.HasField("grammar_vocabulary")
        return self.warmup.grammar_vocabulary if has_grammars else None


class EngineClient(Protocol):
    """The engine core: a `ReplicaPool` in this process, or a `RemoteEngineClient`."""

    checks_grammars: bool  # whether `prepare_grammar` may be given one that was never compiled

    @property
    def adapters(self) -> AdapterNames: ...

    @property
    def is_ready(self) -> bool:
        """Whether any replica is."""

    def running(
        self, message: EngineRequest, sinks: Sequence[OutputSink], abort: Abort
    ) -> AbstractContextManager[object]:
        """Each choice goes to its sink. Leaving the block stops the work, and frees the pages."""

    async def run(self, draining: asyncio.Future[Any], /) -> None:
        """Until the model is lost for good. Once `draining` is done, no shard is waited for."""

    async def close(self) -> None:
        """After `run`: lets go of the connections."""

    async def prepare_grammar(self, grammar: str) -> None: ...

    async def profile(self, seconds: float) -> list[str]:
        """The path of each shard's trace."""

    async def exposition(self, is_ready: bool) -> bytes:
        """The metrics of all the router's processes, in Prometheus's text format."""
