"""What the two ends of a link may ask of each other.

Each choice has a number on the link, and an order has its first choice's.
"""

from typing import Protocol

from outrider_router.errors import RequestError
from outrider_router.inputs.validation import EngineRequest
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.server.builder import EngineInfo, ModelLocation
from outrider_router.telemetry.metrics import Families


class EngineCore(Protocol):
    """The scheduling process. A worker calls it only after it has taken the facts."""

    def note_ready(self) -> None: ...

    def start(self, first: int, order: EngineRequest, /) -> None: ...

    def cancel(self, number: int, /) -> None: ...

    def end(self, first: int, /) -> None: ...

    async def prepare_grammar(self, grammar: str, /) -> None: ...

    async def profile(self, seconds: float, /) -> list[str]: ...

    async def exposition(self, is_ready: bool, /) -> bytes: ...

    async def load_adapter(self, name: str, source: str, may_replace: bool, /) -> None: ...

    async def unload_adapter(self, name: str, /) -> None: ...


class Worker(Protocol):
    def take_model(self, model: ModelLocation, /) -> None: ...

    def take_engine_info(self, engine_info: EngineInfo, /) -> None: ...

    def take_state(self, is_ready: bool, adapter_names: list[str], /) -> None: ...

    def lose(self) -> None:
        """No replica will come back."""

    async def collect(self) -> Families: ...

    def abort(self, first: int, error: RequestError, /) -> None: ...

    def put(self, number: int, output: EngineCoreOutput, /) -> None: ...
