"""What the routes work with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from outrider_router.adapters import AdapterNames
from outrider_router.api.model_defaults import ModelDefaults
from outrider_router.chat.template import ChatTemplate
from outrider_router.generator import Generator
from outrider_router.grammars.checker import GrammarChecker
from outrider_router.limits import Limits
from outrider_router.options import Settings
from outrider_router.text.tokenizer import ModelTokenizer

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Served:
    model_id: str
    compute_type: str
    generator: Generator
    grammars: GrammarChecker
    tokenizer: ModelTokenizer
    template: ChatTemplate
    settings: Settings
    limits: Limits
    adapters: AdapterNames
    defaults: ModelDefaults

    async def run(self, work: Callable[[], _Result], *, is_slow: bool) -> _Result:
        """Slow work, such as writing a grammar, leaves the event loop, and counts as a request."""
        if not is_slow:
            return work()
        with self.generator.counted():
            return await self.generator.in_thread(work)
