"""The answer of /tokenize."""

from itertools import accumulate
from typing import Any

from outrider_router.errors import InvalidRequestError
from outrider_router.text.tokenizer import ModelTokenizer

MAX_CHARACTERS = 2_000_000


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
