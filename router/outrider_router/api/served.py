"""What the routes work with."""

from dataclasses import dataclass

from outrider_router.chat.template import ChatTemplate
from outrider_router.generator import Generator
from outrider_router.limits import Limits
from outrider_router.options import Settings
from outrider_router.text.tokenizer import ModelTokenizer


@dataclass(frozen=True)
class Served:
    model_id: str
    compute_type: str
    generator: Generator
    tokenizer: ModelTokenizer
    template: ChatTemplate
    settings: Settings
    limits: Limits
