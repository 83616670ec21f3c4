"""Reads arguments that are written between tags, and writes them as JSON while they arrive."""

from collections.abc import Callable, Mapping, Set
from json.encoder import encode_basestring
from typing import Any

import msgspec

from outrider_router.outputs.formats.description import TaggedArguments
from outrider_router.outputs.formats.value_types import ANY_TYPE, allows_fractions, argument_types
from outrider_router.outputs.parsing.literals import escaped, literal_as_json
from outrider_router.outputs.parsing.patterns import CallPatterns
from outrider_router.outputs.parsing.stream import END, MalformedCallError, Reader, TextStream

_MAX_SCALAR_CHARS = 64  # of a number or constant, where a string is allowed too
_TYPE_BY_START = {"{": "object", "[": "array", '"': "string", "n": "null"}
_TYPE_BY_START |= dict.fromkeys("tf", "boolean")
_DECLARED_TYPES = {"true": frozenset({"string"}), "false": ANY_TYPE - {"string"}}


def read_tagged_arguments(
    stream: TextStream,
    write: Callable[[str], object],
    patterns: CallPatterns,
    syntax: TaggedArguments,
    parameters: Any,
) -> Reader[None]:
    """Up to the call's tail. `parameters` is the tool's schema, which gives the values' types."""
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    missing = set(properties) if isinstance(properties, Mapping) else set()
    separator = ""
    write("{")
    while (opening := (yield from stream.accept(patterns.key))) and opening["key"]:
        key = opening["key"].strip()
        missing.discard(key)
        write(f"{separator}{encode_basestring(key)}: ")
        separator = ", "
        if syntax.key.endswith("\n") and (yield from stream.peek()) == "\n":
            stream.at += 1
        declared = _DECLARED_TYPES.get(opening.groupdict().get("is_string") or "")
        types = declared or argument_types(parameters, key)
        is_ambiguous = types >= {"string", "number"}
        value = _Value(write, types, is_ambiguous and allows_fractions(parameters, key))
        while True:
            end = yield from stream.copy_until(patterns.value_end, value.add)
            if end[0] == END:
                raise MalformedCallError
            if not end["next_key"] or end["key"].strip() in missing:
                break
            value.add(stream.spelled(end[0][0]))  # it only quotes a tag
            stream.at += 1
        stream.skip(end)
        value.close()
    if opening is None:
        raise MalformedCallError
    write("}")


class _Value:
    """One untyped value. It is held back only while it may be something other than a string."""

    def __init__(self, write: Callable[[str], object], types: Set[str], fractions: bool) -> None:
        self._write, self._types, self._allows_fractions = write, types, fractions
        self._held: list[str] | None = []
        self._length = 0
        self._start = ""  # the first character that is not white space
        if types == {"string"}:
            self._begin_string()

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(encode_basestring(text)[1:-1])
            return
        self._held.append(text)
        self._length += len(text)
        self._start = self._start or text.lstrip()[:1]
        if self._start and self._length > _MAX_SCALAR_CHARS and self._must_be_string():
            self._begin_string()

    def close(self) -> None:
        if self._held is None:
            self._write('"')
        else:
            text = "".join(self._held)
            self._write(self._typed(text) or encode_basestring(text))

    def _begin_string(self) -> None:
        self._write('"' + escaped("".join(self._held or ())))
        self._held = None

    def _must_be_string(self) -> bool:
        """Unless it is short."""
        may_nest = self._start in ("{", "[") and _TYPE_BY_START[self._start] in self._types
        return "string" in self._types and not may_nest

    def _typed(self, text: str) -> str | None:
        """As JSON, or None if it is a string. One that fits no type is left for the tool."""
        try:
            msgspec.json.decode(text)
            value: str | None = text.strip()
        except (msgspec.DecodeError, RecursionError):
            value = literal_as_json(text)
        if value is None or "string" not in self._types:
            return value
        kind = _TYPE_BY_START.get(value[0], "number")
        if kind == "string" or kind not in self._types:
            return None
        if kind in ("object", "array"):
            return None if self._must_be_string() else value
        is_fraction = kind == "number" and not value.lstrip("-").isdigit()
        return (
            None if text != text.strip() or (is_fraction and not self._allows_fractions) else value
        )
