"""What the routes work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from outrider_router.api.model_defaults import ModelDefaults
from outrider_router.api.model_tasks import Task
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.transcription.transcriber import Transcriber
from outrider_router.response_store.store import ResponseStore
from outrider_runtime.config import OutriderConfig

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class AppState:
    """The engine, and what the routes must know of the model and the config."""

    model_id: str
    tasks: tuple[Task, ...]
    compute_type: str
    engine: AsyncEngine
    config: OutriderConfig
    defaults: ModelDefaults
    responses: ResponseStore
    transcriber: Transcriber | None = None  # of a speech model

    async def run(self, work: Callable[[], _Result], *, is_slow: bool) -> _Result:
        """Slow work, such as writing a grammar, leaves the event loop, and counts as a request."""
        if not is_slow:
            return work()
        with self.engine.count_request():
            return await self.engine.run_in_thread(work)
