"""Which grammars `BoundedStrings` is exact for. Whatever is not known here rules a grammar out."""

import json
import re
from typing import Any

# In a grammar that passes, only a string that may hold any text can have this character.
FILLER = "~"

_INERT_KEYWORDS = {
    *("type", "minLength", "maxLength", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("title", "description", "default", "examples"),
}
_FORMATS_WITHOUT_FILLER = ("date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6")
_TYPES_WITHOUT_STRINGS = ("null", "boolean", "integer", "number")
_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[\w.-]+)?")
_SPACE = r"([ \n\r\t]|\\[nrt])"
_WHITESPACE_PATTERN = re.compile(rf"({_SPACE}|\[{_SPACE}+\]|[()|*+?]|\{{\d+(,\d*)?\}})*")


def has_plain_bounded_strings(grammar: str) -> bool:
    """Whether it is a JSON Schema with a `maxLength`, in which a string has one reading.

    Then nothing but its length limits a string that takes `FILLER`, and what may follow the string
    does not depend on its text. Patterns, and alternatives that both hold strings, break that.
    """
    if '"maxLength"' not in grammar:
        return False
    try:
        (main,) = json.loads(grammar)["grammars"]
        return bool(main.keys() == {"json_schema"}) and _is_plain(main["json_schema"])
    except (ValueError, RecursionError):  # Lark, several subgrammars, or very deep
        return False


def _is_plain(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return isinstance(schema, bool)
    return all(_is_plain_keyword(keyword, value) for keyword, value in schema.items())


def _is_plain_keyword(keyword: str, value: Any) -> bool:
    match keyword, value:
        case "items" | "additionalProperties", _:
            return _is_plain(value)
        case "prefixItems", list():
            return all(map(_is_plain, value))
        case "properties" | "$defs" | "definitions", dict():
            return FILLER not in "".join(value) and all(map(_is_plain, value.values()))
        case "required" | "enum" | "const", _:
            return FILLER not in json.dumps(value)
        case "anyOf", list():
            return all(map(_is_plain, value)) and sum(map(_may_hold_strings, value)) <= 1
        case "$ref", str():
            return bool(_REFERENCE.fullmatch(value))
        case "format", _:
            return value in _FORMATS_WITHOUT_FILLER
        case "x-guidance", {"whitespace_pattern": str(pattern)} if len(value) == 1:
            return bool(_WHITESPACE_PATTERN.fullmatch(pattern))
        case "x-guidance", _:
            return bool(value == {"whitespace_flexible": False})
    return keyword in _INERT_KEYWORDS


def _may_hold_strings(schema: Any) -> bool:
    return not (isinstance(schema, dict) and schema.get("type") in _TYPES_WITHOUT_STRINGS)
