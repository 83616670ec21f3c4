"""The answer of /tokenize."""

from itertools import accumulate
from typing import Any

from outrider_router.errors import InvalidRequestError
from outrider_router.generator import Generator
from outrider_router.images.illustrated import Illustrated
from outrider_router.query import Templated
from outrider_router.text.tokenizer import ModelTokenizer

MAX_CHARACTERS = 2_000_000


async def with_image_tokens(prompt: str | Templated, generator: Generator) -> str:
    async with generator.illustrated([prompt]) as (found,):
        written = found.prompt if isinstance(found, Illustrated) else prompt
    return written.text if isinstance(written, Templated) else written


def list_tokens(
    text: str, tokenizer: ModelTokenizer, *, add_special_tokens: bool
) -> list[dict[str, Any]]:
    """Offsets count UTF-8 bytes. This may take long."""
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(f"the text to tokenize is over {MAX_CHARACTERS} characters")
    offsets = list(accumulate((len(character.encode()) for character in text), initial=0))
    return [
        {"id": token_id, "text": text[start:stop], "start": offsets[start], "stop": offsets[stop]}
        for token_id, start, stop in tokenizer.spans(text, add_special_tokens=add_special_tokens)
    ]
