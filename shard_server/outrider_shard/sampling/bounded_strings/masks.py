"""A bounded string's later masks, from its first.

Near the string's limit, llguidance visits every token that is too long, which takes milliseconds
in a large vocabulary. Yet the mask is the string's first one, less the tokens that no longer fit.
"""

import re
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLTokenizer

from outrider_shard.sampling.bounded_strings.schemas import FILLER

Masks = npt.NDArray[np.int32]  # a bit for each token, along the last axis

_MAX_ROOM = 64  # characters. With more left, few tokens are too long, and llguidance is quick.
_SKIPPED_MASKS = 6  # before such a string is measured again, since that holds the GIL
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# An escape, which the token's end may cut short. A surrogate pair is one character.
_ESCAPE = re.compile(rb"\\u[dD][89abAB]\w\w\\(u\w{0,4})?|\\u\w{0,4}|\\.?", re.DOTALL)


@dataclass(slots=True)
class OpenString:
    """A string that is being written."""

    first_mask: Masks
    room: int = 0  # for characters; 0 if it has to be measured
    masks_to_skip: int = 0


class BoundedStrings:
    """Tables of one vocabulary. They serve the grammars that pass `has_plain_bounded_strings`."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        """Raises `ValueError` if a quote or the filler is not a token."""
        texts = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        self._quote, self._filler = texts.index(b'"'), texts.index(FILLER.encode())
        self._fillers = [self._filler] * _MAX_ROOM
        self._may_close = frozenset(token for token, text in enumerate(texts) if b'"' in text)
        lengths = np.zeros(-(-len(texts) // 32) * 32, np.int32)
        lengths[: len(texts)] = [_characters(text) for text in texts]
        self._whole_characters = [
            length if _is_plain(text) else _MAX_ROOM
            for text, length in zip(texts, lengths.tolist(), strict=False)
        ]
        self._fitting = [
            np.packbits(lengths <= room, bitorder="little").view(np.int32)
            for room in range(_MAX_ROOM)
        ]

    def open(self, masks: Masks, line: int) -> OpenString | None:
        """If that mask is from between a string's characters, and past its `minLength`."""
        is_inside = allows(masks, line, self._filler) and allows(masks, line, self._quote)
        return OpenString(masks[line].copy()) if is_inside else None

    def after(self, string: OpenString, token: int) -> OpenString | None:
        """Updates it for a token that the matcher consumes. None if that may have closed it."""
        string.room = max(string.room - self._whole_characters[token], 0)
        return None if token in self._may_close else string

    def narrow(self, string: OpenString, matcher: LLMatcher, out: Masks) -> bool:
        """Writes the matcher's mask, or returns False if it is llguidance's to compute."""
        if string.masks_to_skip:
            string.masks_to_skip -= 1
            return False
        room = string.room or matcher.validate_tokens(self._fillers)
        if room == _MAX_ROOM:
            string.masks_to_skip = _SKIPPED_MASKS
        # There is no room inside a character, nor at the limit, where the quote is forced.
        if not 0 < room < _MAX_ROOM:
            return False
        string.room = room
        np.bitwise_and(string.first_mask, self._fitting[room], out)
        return True


def allows(masks: Masks, line: int, token: int) -> bool:
    return masks.item(line, token // 32) >> token % 32 & 1 == 1


def _is_plain(text: bytes) -> bool:
    """Whether it is whole characters, and no escape."""
    return b"\\" not in text and text.decode(errors="ignore").encode() == text


def _characters(text: bytes) -> int:
    """How many a token begins inside a string, before any closing quote."""
    if b"\\" in text:
        text = _ESCAPE.sub(b"x", text)
    return len(text.partition(b'"')[0].translate(None, _CONTINUATION_BYTES))
