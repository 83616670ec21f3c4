"""A request in its one internal form, whichever dialect it came in."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.thinking_budget import ThinkingBudget
from outrider_router.outputs.chat_parser import ChatParser
from outrider_router.outputs.repetition import RepetitionLimit


@dataclass(frozen=True)
class TemplatedPrompt:
    """A chat template's output, which mostly has its BOS already. It may hold image markers."""

    text: str
    is_complete: bool = False  # it gets no BOS even if it has none


Prompt = str | list[int] | TemplatedPrompt


@dataclass(frozen=True)
class GenerateRequest:
    """What `AsyncEngine.generate` takes: prompts, sampling parameters and stop conditions."""

    prompts: Sequence[Prompt]
    sampling: pb.Sampling  # without the seed, and without the token ids that we have to look up
    choices: int = 1  # for each prompt
    # For a speech model, a clip for each prompt: little-endian int16 samples, mono, at 16 kHz.
    audio: Sequence[bytes] = ()
    seed: int | None = None
    add_special_tokens: bool | None = None  # by default, to a text that no template has written
    truncate: int | None = None  # keep only this many of each prompt's tokens
    truncation_side: Literal["left", "right"] = "left"  # the end that loses tokens
    score_prompt: bool = False
    max_new_tokens: int | None = None  # it also ends where the context does
    required_new_tokens: int = 1  # it is refused unless this many fit after the prompt
    stops: Sequence[str] = ()
    keep_stop: bool = False
    new_parser: Callable[[], ChatParser] | None = None  # a chat's: one for each choice
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    repetition: RepetitionLimit | None = None
    visible_ids: Set[int] = frozenset()  # special tokens, and stop tokens, that stay in the text
    thinking_budget: ThinkingBudget | None = None
    reasoning_start: str = ""  # a chat's marker, which tells what its next turn may leave out
    bad_words: Sequence[str] = ()
    dry_breakers: Sequence[str] = ()
    cache_salt: str | None = None
    priority: int = 0
    adapter_id: str | None = None
    model: str | None = None  # without an `adapter_id`, this may name an adapter

    @property
    def characters(self) -> int:
        texts = (p.text if isinstance(p, TemplatedPrompt) else p for p in self.prompts)
        return sum(len(text) for text in texts if isinstance(text, str))
