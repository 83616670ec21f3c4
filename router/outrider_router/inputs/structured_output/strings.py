"""A string's schema as a Lark terminal, for formats that write strings without JSON's escapes."""

from outrider_router.inputs.json_schema.alternatives import Alternative
from outrider_router.inputs.json_schema.keywords import UnenforceableError
from outrider_router.inputs.json_schema.regex_syntax import (
    ALL,
    END,
    START,
    Anchor,
    Chars,
    Choice,
    OtherDialectError,
    Regex,
    Repeat,
    Sequence,
    parse,
    to_rust_syntax,
)
from outrider_router.inputs.structured_output.grammar import quoted
from outrider_router.inputs.structured_output.lark import either, regex

_YEAR = "([1-9][0-9]{3})"
_LEAP_YEAR = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_URI_PART = r"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
# llguidance has these only within JSON. The other formats are left to validation.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


def string_conditions(string: Alternative) -> tuple[list[str], bool]:
    """Terminals that the text must all match, and whether they say all that the schema does."""
    conditions: list[str | None] = [*map(_pattern, string.each("pattern"))]
    conditions += [regex(_FORMATS[f]) if f in _FORMATS else None for f in string.each("format")]
    least, most = max(string.each("minLength"), default=0), string.each("maxLength")
    if least or most:
        conditions.append(f"/(?s:.{{{least},{min(most, default='')}}})/")
    if string.values is not None:
        conditions.append(either(map(quoted, string.values)))
    return list(filter(None, conditions)), None not in conditions


def _pattern(source: str) -> str | None:
    """A schema's pattern may match anywhere in the text, and a terminal matches all of it."""
    try:
        return regex(to_rust_syntax(_padded(_padded(parse(source), START), END)))
    except (OtherDialectError, UnenforceableError):
        return None


def _padded(pattern: Regex, side: Anchor) -> Regex:
    """With any text on that side, unless it is anchored there."""
    step = 1 if side is START else -1
    if pattern is side:
        return Sequence([])
    if isinstance(pattern, Choice):
        return Choice([_padded(item, side) for item in pattern.items])
    if isinstance(pattern, Sequence) and pattern.items:
        outermost, *others = pattern.items[::step]
        return Sequence([_padded(outermost, side), *others][::step])
    items: list[Regex] = [Repeat(Chars(ALL), 0, None), pattern]
    return Sequence(items[::step])
