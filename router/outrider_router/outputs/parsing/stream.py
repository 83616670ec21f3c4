"""The text that the readers consume, as it arrives."""

import re
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

import regex

# Decoded text has no surrogates. So one stands for the output's end, and one for each marker that
# is a token, which text that spells the marker can then never match.
END = "\ud800"
SENTINELS = "\ud800-\ud8ff"  # for a character class

_T = TypeVar("_T")
Reader = Generator[None, None, _T]
Pattern = regex.Pattern[str]  # `regex` can tell that a text may yet match, which `re` cannot
Match = regex.Match[str]


class OutputCutError(Exception):
    """Thrown into the readers when a limit has ended the output, instead of the model."""


class MalformedCallError(Exception):
    """What is being read is no call in this format."""


class Delimiter(NamedTuple):
    """What ends a run of text. It always matches `END`."""

    first_character: re.Pattern[str]
    pattern: Pattern

    @classmethod
    def of(cls, first_characters: str, source: str) -> "Delimiter":
        first = re.compile(f"[{re.escape(first_characters)}{END}]")
        return cls(first, regex.compile(f"{source}|{END}"))


class TextStream:
    """`text[at:]` is unread. What has been read is dropped, unless there is a mark."""

    __slots__ = ("_kept", "_offset", "_spellings", "at", "reread_chars", "text", "token_count")

    def __init__(self, spellings: dict[int, str]) -> None:
        self.text, self.at, self.token_count = "", 0, 0
        self.reread_chars = 0
        self._spellings = spellings
        self._offset = 0  # of `text` in the output
        self._kept: list[str] | None = None

    def append(self, text: str) -> None:
        if self._kept is not None:
            self._kept.append(self.text[: self.at])
        self._offset += self.at
        self.text, self.at = self.text[self.at :] + text, 0
        self.token_count += 1

    def spelled(self, text: str) -> str:
        """With markers in place of their sentinels."""
        return text if text.isascii() else text.translate(self._spellings)

    def mark(self) -> int:
        """A place to `rewind` to, until `release`."""
        if self._kept is None:
            self._kept = []
        return self.position

    @property
    def position(self) -> int:
        return self._offset + self.at

    def rewind(self, mark: int) -> str:
        """Returns what is now unread again."""
        position = self.position
        self.reread_chars += position - mark
        if mark < self._offset:
            kept = "".join(self._kept or ())
            self.text, self._offset, self._kept = kept + self.text, self._offset - len(kept), []
        self.at = mark - self._offset
        return self.text[self.at : position - self._offset]

    def read_since(self, mark: int) -> str:
        """As much of that as has been read since the last `append`."""
        return self.text[max(0, mark - self._offset) : self.at]

    def release(self) -> None:
        self._kept = None

    def take_rest(self) -> str:
        rest, self.at = self.text[self.at :], len(self.text)
        return rest

    def peek(self) -> Reader[str]:
        while self.at == len(self.text):
            yield
        return self.text[self.at]

    def look(self, pattern: Pattern) -> Reader[Match | None]:
        """Waits until it is certain whether `pattern` comes next."""
        while (match := pattern.match(self.text, self.at, partial=True)) and match.partial:
            yield
        return match

    def accept(self, pattern: Pattern) -> Reader[Match | None]:
        """As `look`, and reads the match: all of it, or up to its group `end`."""
        if match := (yield from self.look(pattern)):
            self.skip(match)
        return match

    def skip(self, match: Match) -> None:
        has_end = "end" in match.re.groupindex and match.start("end") >= 0
        self.at = match.start("end") if has_end else match.end()

    def copy_until(self, delimiter: Delimiter, write: Callable[[str], object]) -> Reader[Match]:
        """Passes on text once it is certain to be before the delimiter, which stays unread."""
        search, pattern = delimiter.first_character.search, delimiter.pattern
        while True:
            text, at, match = self.text, self.at, None
            found = search(text, at)
            while found and not (match := pattern.match(text, found.start(), partial=True)):
                found = search(text, found.end())
            self.at = end = found.start() if found else len(text)
            if end > at:
                run = text[at:end]
                write(run if run.isascii() else run.translate(self._spellings))
            if match and not match.partial:
                return match
            yield
