"""What the HTTP and text work needs of the replicas, in their process or in another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from outrider_router.engine.lora_registry import AdapterNames
from outrider_router.errors import RequestError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import OutputSink

Abort = Callable[[RequestError], None]


class EngineClient(Protocol):
    @property
    def adapters(self) -> AdapterNames: ...

    @property
    def is_ready(self) -> bool:
        """Whether any replica is."""

    def running(
        self, order: EngineRequest, sinks: Sequence[OutputSink], abort: Abort
    ) -> AbstractContextManager[object]:
        """Each choice goes to its sink. Leaving the block stops the work, and frees the pages."""

    async def prepare_grammar(self, grammar: str) -> None: ...

    async def profile(self, seconds: float) -> list[str]:
        """The path of each shard's trace."""

    async def exposition(self, is_ready: bool) -> bytes:
        """The metrics."""
