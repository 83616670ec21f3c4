"""The bytes that each token adds to a text."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Each token's bytes, so that the detokenizer keeps only an unfinished character.

    tokenizers' `DecodeStream` has to be primed with the prompt, which it can echo; it holds
    invalid bytes without limit, and it cannot be flushed.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode  # late, as in the loader

        self._tokenizer = tokenizer
        self._byte_of = {char: byte for byte, char in bytes_to_unicode().items()}  # byte-level BPE
        added = tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._stages = set(_stages(decoder))
        self.has_every_byte = bool(self._stages & {"ByteLevel", "ByteFallback"})
        # Decoders strip the space that starts a text, so a token is decoded after this one.
        self._prefix_ids: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(tokenizer.decode(self._prefix_ids, skip_special_tokens=False))
        self._cache: dict[int, bytes] = {}
        self.ids_containing = lru_cache(16)(self._ids_containing)

    def bytes_of(self, token_id: int) -> bytes:
        """Empty for an id that the model has and the tokenizer lacks."""
        if (cached := self._cache.get(token_id)) is None:
            cached = self._cache[token_id] = self._find(token_id)
        return cached

    def _ids_containing(self, texts: tuple[str, ...]) -> list[int]:
        """Slow: it reads the whole vocabulary."""
        if not texts:
            return []
        search = re.compile(b"|".join(re.escape(text.encode()) for text in texts)).search
        return [i for i in range(self._tokenizer.get_vocab_size()) if search(self.bytes_of(i))]

    def _find(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        text: str = self._tokenizer.decode([*self._prefix_ids, token_id], skip_special_tokens=False)
        if "\ufffd" in text:  # perhaps part of a character, which only the token's name can tell
            if "ByteLevel" in self._stages and set(token) <= self._byte_of.keys():
                return bytes(self._byte_of[character] for character in token)
            if "ByteFallback" in self._stages and (match := _BYTE_TOKEN.fullmatch(token)):
                return bytes.fromhex(match[1])
        return text[self._prefix_length :].encode()


def _stages(decoder: dict[str, Any]) -> Iterator[str | None]:
    yield decoder.get("type")
    for stage in decoder.get("decoders", ()):
        yield from _stages(stage)
