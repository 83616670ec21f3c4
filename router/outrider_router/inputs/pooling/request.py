"""A request to a pooling model in its one internal form, whichever dialect it came in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.inputs.tokenizer import ModelTokenizer


class TextPair(NamedTuple):
    """Two texts that a cross-encoder reads together."""

    query: str
    document: str


class ImageInput(NamedTuple):
    """An image, for a model that embeds those. The engine fills in the last two fields."""

    marked: str  # as `markers.mark_url` gives it
    media: bytes = b""  # a `pb.Media`
    token_count: int = 0


# Token ids go to the model as they are: with no prompt and no special tokens.
PoolingInput = str | list[int] | TextPair | TemplatedPrompt | ImageInput


@dataclass(frozen=True)
class PoolingRequest:
    """What `AsyncEngine.pool` takes: all the inputs of one client request."""

    inputs: Sequence[PoolingInput]
    # None refuses an input that is too long. Otherwise each is cut to so many tokens, special ones
    # included, or to the model's length if that is less.
    truncate: int | None = None
    # The end that loses tokens. By default, as the tokenizer's files say.
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool = True
    # The first of these that is given chooses the text that goes before each input. With none it
    # is the model's default prompt. A role that the model has no prompt for gets no text.
    prompt: str | None = None  # for a reranker that is a language model: its instruction
    prompt_name: str | None = None
    role: Literal["query", "document"] | None = None
    normalize: bool | None = None  # an embedding; by default, as the model's files say
    use_activation: bool = True  # False gives a classifier's raw logits
    cache_salt: str | None = None
    priority: int = 0
    adapter_id: str | None = None
    model: str | None = None  # without an `adapter_id`, this may name an adapter

    @property
    def characters(self) -> int:
        """A token id counts as one."""
        return sum(map(_size, self.inputs))

    def keeps_end(self, tokenizer: ModelTokenizer) -> bool:
        """Whether truncation takes tokens from the start."""
        return (self.truncation_side or tokenizer.pretrained.truncation_side) == "left"


def _size(one: PoolingInput) -> int:
    if isinstance(one, ImageInput):
        return one.token_count
    if isinstance(one, TextPair):
        return len(one.query) + len(one.document)
    return len(one.text if isinstance(one, TemplatedPrompt) else one)
