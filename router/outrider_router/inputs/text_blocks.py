"""Cuts a prompt into blocks whose ids, one after the other, are those of the whole prompt.

`tokenizers` first splits a text at its added tokens, leftmost and longest, and then normalizes and
encodes each piece alone. A piece's place matters only in whether it begins the text. So a cut just
before an added token changes nothing, provided that the token always matches there and does not
look at or take what precedes it.
"""

import re
import string
from collections.abc import Collection, Iterable, Iterator

from tokenizers import AddedToken

# No space, which the token before might strip, and no word character, which it might look at.
_FIRST_CHARACTERS = frozenset(string.punctuation) - {"_"}
_SEARCH_CHARS = 1 << 16  # a search holds the GIL


class BlockSplitter:
    """The blocks of a text begin with those of any text that it extends, but for the last."""

    def __init__(self, added: Collection[AddedToken], wanted: Iterable[str]) -> None:
        """It cuts before those of the `wanted` tokens at which that is safe."""
        self.markers = sorted(_safe_markers(added, wanted))
        self._search = re.compile("|".join(map(re.escape, self.markers))).search
        self._window_chars = _SEARCH_CHARS + max(map(len, self.markers), default=0)

    def blocks(self, text: str, min_chars: int) -> Iterator[str]:
        """The last one may be shorter."""
        start = 0
        while self.markers and (cut := self._next_cut(text, start + min_chars)):
            yield text[start:cut]
            start = cut
        yield text[start:]

    def _next_cut(self, text: str, position: int) -> int | None:
        for low in range(position, len(text), _SEARCH_CHARS):
            if found := self._search(text, low, low + self._window_chars):
                return found.start()
        return None


def _safe_markers(added: Collection[AddedToken], wanted: Iterable[str]) -> set[str]:
    raw = [token for token in added if not token.normalized]  # the others are matched in the pieces
    markers = {t.content for t in raw if t.content[:1] in _FIRST_CHARACTERS}.intersection(wanted)
    firsts = {marker[0] for marker in markers}
    # What could match at a marker's place instead: a token that looks back, or the rest of one
    # that began earlier.
    rivals = {token.content for token in raw if token.lstrip or token.single_word}
    for token in raw:
        text = token.content
        rivals.update(text[i:] for i in range(1, len(text)) if text[i] in firsts)
    return {m for m in markers if not any(m.startswith(r) or r.startswith(m) for r in rivals)}
