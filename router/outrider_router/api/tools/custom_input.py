"""A custom call's input, to and from the JSON arguments of its function."""

import json
import re
from contextlib import suppress
from typing import Literal

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING_CHARS = 128
# Whole characters of a JSON string. A high surrogate waits until what follows it is known.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u.{4})))*+"
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_arguments(text: str) -> str:
    """A custom call's input, as its function's arguments."""
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomInput:
    """Turns one call's JSON arguments back into its input, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["opening", "string", "ended", "other"] = "opening"
        self._arguments: list[str] = []
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def feed(self, arguments: str) -> str:
        """What the input grows by."""
        self._arguments.append(arguments)
        if self._state in ("ended", "other"):
            return ""
        self._unread += arguments
        if self._state == "opening":
            if not (opening := _OPENING.match(self._unread)):
                self._state = "other" if len(self._unread) > _MAX_OPENING_CHARS else "opening"
                return ""
            self._state, self._unread = "string", self._unread[opening.end() :]
        whole = found[0] if (found := _CHARACTERS.match(self._unread)) else ""
        self._unread = self._unread[len(whole) :]
        if self._unread.startswith('"') or len(self._unread) > _LONGEST_ESCAPE:
            self._state = "ended"
        return self._add(json.loads(f'"{whole}"', strict=False))

    def finish(self) -> str:
        """The rest. Of arguments with another shape: their one string, or else all of them."""
        if self._state in ("string", "ended"):
            return ""
        text = "".join(self._arguments)
        with suppress(ValueError, RecursionError):
            match json.loads(text, strict=False):
                case {"input": str(value)}:
                    text = value
                case dict(others) if [type(one) for one in others.values()] == [str]:
                    (text,) = others.values()
        return self._add(text)

    def _add(self, text: str) -> str:
        self._pieces.append(text := _SURROGATE.sub("\ufffd", text))
        return text
