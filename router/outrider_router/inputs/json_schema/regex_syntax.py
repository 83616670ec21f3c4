"""Reads the regular expressions of JSON Schema (ECMAScript's), and writes them in Rust's syntax."""

import re
from dataclasses import dataclass

from outrider_router.inputs.json_schema.keywords import UnenforceableError

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and with both ends


@dataclass(eq=False)
class Chars:
    """One character of a set. With Unicode properties in it, only its `source` is known."""

    ranges: Ranges
    source: str | None = None


@dataclass(eq=False)
class Sequence:
    """One after the other."""

    items: list["Regex"]


@dataclass(eq=False)
class Choice:
    """Any one of them."""

    items: list["Regex"]


@dataclass(eq=False)
class Repeat:
    """From `least` to `most` times."""

    item: "Regex"
    least: int
    most: int | None


@dataclass(eq=False)
class Look:
    """A look-ahead or a look-behind."""

    item: "Regex"
    negated: bool
    behind: bool = False


@dataclass(eq=False)
class Anchor:
    """The start or the end of the text."""

    symbol: str


Regex = Chars | Sequence | Choice | Repeat | Look | Anchor
START, END = Anchor("^"), Anchor("$")
ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class OtherDialectError(Exception):
    """The pattern has syntax that is not ECMAScript's and may be Rust's, such as flags."""


def merged(ranges: list[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def inverted(ranges: Ranges) -> Ranges:
    """Never with surrogates, which are no characters."""
    taken = merged([(-1, -1), *ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)])
    return tuple((taken[i][1] + 1, taken[i + 1][0] - 1) for i in range(len(taken) - 1))


def _of(characters: str) -> Ranges:
    return merged([(ord(character), ord(character)) for character in characters])


_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": merged([*_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000"), (0x2000, 0x200A)]),
}
_CLASSES |= {name.upper(): inverted(ranges) for name, ranges in _CLASSES.items()}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{0,9}))?\})\??")
_GROUP = re.compile(r"\((\?(?::|<?[=!]|P?<\w+>))?")
_CODE = re.compile(
    r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    r"|[ux]\{([0-9a-fA-F]{1,6})\}|u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})"
)
_PROPERTY = re.compile(r"[pP]\{[\w=]+\}")
_MAX_NESTING = 50


def parse(pattern: str) -> Regex:
    return _Parser(pattern).whole()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._text = pattern
        self._at = 0

    def whole(self) -> Regex:
        regex = self._choice(0)
        if self._at < len(self._text):
            raise _invalid()
        return regex

    def _choice(self, depth: int) -> Regex:
        if depth > _MAX_NESTING:
            raise OtherDialectError
        branches: list[list[Regex]] = [[]]
        while self._at < len(self._text) and self._text[self._at] != ")":
            if self._skip("|"):
                branches.append([])
                continue
            item = self._atom(depth)
            while found := self._match(_QUANTIFIER):
                item = Repeat(item, *_counts(found))
            branches[-1] += item.items if isinstance(item, Sequence) else [item]
        items: list[Regex] = [Sequence(branch) for branch in branches]
        return items[0] if len(items) == 1 else Choice(items)

    def _atom(self, depth: int) -> Regex:
        if group := self._match(_GROUP):
            if self._text.startswith("?", self._at):
                raise OtherDialectError
            inner, kind = self._choice(depth + 1), group[1] or ""
            if not self._skip(")"):
                raise _invalid()
            return Look(inner, "!" in kind, "<" in kind) if kind.endswith(("=", "!")) else inner
        if self._skip("["):
            return self._class()
        if self._skip("^") or self._skip(r"\A"):
            return START
        if self._skip("$") or self._skip(r"\z") or self._skip(r"\Z"):
            return END
        if self._skip("."):
            return Chars(inverted(_of("\n")))
        if self._skip(r"\b") or self._skip(r"\B"):
            raise UnenforceableError("it has a word boundary")
        if self._text[self._at] in "*+?":
            raise _invalid()
        member = self._member()
        return Chars((), member) if isinstance(member, str) else _chars(member)

    def _class(self) -> Chars:
        negated, ranges, properties = self._skip("^"), list[tuple[int, int]](), ""
        while not self._skip("]"):
            if self._text.startswith(("[:", "&&"), self._at):
                raise OtherDialectError
            low = self._member()
            if isinstance(low, str):
                properties += low
            elif _is_one(low) and not self._text.startswith("-]", self._at) and self._skip("-"):
                high = self._member()
                if isinstance(high, str) or not _is_one(high):  # the dash is itself
                    properties += high if isinstance(high, str) else ""
                    ranges += [*low, *_of("-"), *(() if isinstance(high, str) else high)]
                elif low > high:
                    raise _invalid()
                else:
                    ranges.append((low[0][0], high[0][0]))
            else:
                ranges += low
        chars = _chars(merged(ranges))
        if properties:
            return Chars((), f"[{'^' * negated}{_format_ranges(chars.ranges)}{properties}]")
        return Chars(inverted(chars.ranges)) if negated else chars

    def _member(self) -> Ranges | str:
        """One character or escape. A Unicode property comes back as it is written."""
        escaped = self._skip("\\")
        if escaped and (found := self._match(_PROPERTY)):
            return f"\\{found[0]}"
        if escaped and (found := self._match(_CODE)):
            first, *rest = (int(digits, 16) for digits in found.groups() if digits)
            code = 0x10000 + ((first - 0xD800) << 10) + rest[0] - 0xDC00 if rest else first
            if code > 0x10FFFF:
                raise _invalid()
            return ((code, code),)
        if self._at == len(self._text):
            raise _invalid()
        character = self._text[self._at]
        self._at += 1
        if not escaped or not (character.isascii() and character.isalnum()):
            return _of(character)
        if character in "123456789k":
            raise UnenforceableError("it has a backreference")
        if character not in _CLASSES and character not in _CONTROLS:
            raise OtherDialectError
        return _CLASSES.get(character) or _of(_CONTROLS[character])

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found


def _invalid() -> UnenforceableError:
    return UnenforceableError("it is not a valid regular expression")


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _chars(ranges: Ranges) -> Chars:
    """Without any surrogates."""
    return Chars(inverted(inverted(ranges)) if ranges and ranges[-1][1] >= 0xD800 else ranges)


def _counts(quantifier: re.Match[str]) -> tuple[int, int | None]:
    symbol, least, comma, most = quantifier.groups()
    if symbol:
        return int(symbol == "+"), 1 if symbol == "?" else None
    if most and int(most) < int(least):
        raise _invalid()
    return int(least), int(most) if most else None if comma else int(least)


def to_rust_syntax(regex: Regex) -> str:
    """In syntax that means the same to Rust and to Python. It must have no look-around."""
    match regex:
        case Chars(ranges, source):
            return source or chars_to_rust_syntax(ranges)
        case Sequence(items):
            return "".join(map(to_rust_syntax, items))
        case Choice(items):
            return f"(?:{'|'.join(map(to_rust_syntax, items))})"
        case Repeat(item, least, most):
            return f"(?:{to_rust_syntax(item)}){{{least},{'' if most is None else most}}}"
        case Anchor(symbol):
            return symbol
    raise AssertionError(regex)


def chars_to_rust_syntax(ranges: Ranges) -> str:
    if _is_one(ranges):
        return _format_character(ranges[0][0])
    if not ranges or ranges == ALL:
        return r"[\s\S]" if ranges else r"[^\s\S]"
    if ranges[-1][1] == ALL[-1][1]:
        return f"[^{_format_ranges(inverted(ranges))}]"
    return f"[{_format_ranges(ranges)}]"


def _format_ranges(ranges: Ranges) -> str:
    return "".join("-".join(map(_format_character, dict.fromkeys(ends))) for ends in ranges)


def _format_character(code: int) -> str:
    if code < 128 and chr(code).isalnum():
        return chr(code)
    return (
        f"\\x{code:02x}" if code < 128 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
    )
