"""Writes a grammar in llguidance's Lark, rule by rule."""

import re
from collections.abc import Iterable, Mapping, Sequence

from outrider_router.inputs.structured_output.grammar import (
    Subgrammar,
    from_lark,
    quoted,
    serialize_grammar,
)

ANY_TEXT = "/(?s:.*)/"
_WORD_OR_CHARACTER = re.compile(r"\w+|.", re.DOTALL)


class LarkWriter:
    """Collects rules and subgrammars. Its methods return expressions for use in other rules."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that the model writes as one token."""
        self.marker_ids = marker_ids
        longest_first = sorted(marker_ids, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, Subgrammar] = {}
        self._name_count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("r", "", body)

    def terminal(self, body: str) -> str:
        """One lexeme, which reads as far as it can and never gives text back."""
        return self._named("T", "", body)

    def lazy(self, body: str) -> str:
        """One lexeme, which ends at its first match."""
        return self._named("r", "[lazy]", body)

    def subgrammar(self, part: Subgrammar) -> str:
        key = ("@", repr(part))
        if key not in self._names:
            self._names[key] = self.new_name("g")
            self._subgrammars[self._names[key]] = part
        return f"@{self._names[key]}"

    def split(self, text: str) -> list[str]:
        """Plain text at the even places, and markers that are tokens at the odd ones."""
        return self._marker.split(text)

    def literal(self, text: str) -> str:
        """Markers are tokens. The rest goes by words, so that alternatives may begin alike."""
        return " ".join(
            f"<[{self.marker_ids[piece]}]>" if index % 2 else plain(piece)
            for index, piece in enumerate(self.split(text))
            if piece
        )

    def text_until(self, marker: str, conditions: Sequence[str] = (), also: str = "") -> str:
        """Text that matches all of `conditions`, or else `also`, and then `marker`."""
        lead, *rest = self.split(marker)
        text = " & ".join([*conditions, self.text_before(marker)])
        body = f"({text}{f' | {also}' if also else ''}) {quoted(lead) if lead else ''}"
        return f"{self.terminal(body)} {self.literal(''.join(rest))}"

    def text_before(self, marker: str) -> str:
        """A regex for any text in which the parser does not find `marker`."""
        lead, *rest = self.split(marker.strip())
        if not rest:
            return _text_without(lead)
        # llguidance keeps a token in angle brackets apart from text, and others only if special.
        return ANY_TEXT if rest[0][0] + rest[0][-1] == "<>" else _text_without(rest[0])

    def serialize(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._lines])
        return serialize_grammar(from_lark(source), self._subgrammars)

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = (prefix + options, body)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + options, body)
        return self._names[key]


def plain(text: str) -> str:
    """Text in which nothing is a marker."""
    return " ".join(map(quoted, _WORD_OR_CHARACTER.findall(text)))


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option.strip() or '""' for option in dict.fromkeys(options)) + ")"


def regex(source: str) -> str:
    escaped = re.sub(r"(?s)\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), source)
    return f"/{escaped}/"


def _text_without(marker: str) -> str:
    """A regex for any text that lacks `marker`.

    Lark's `~` would do, but together with a length limit it exhausts llguidance's lexer.
    """
    length = len(marker[0] + marker[1:].partition(marker[0])[0])  # no start may lie in another
    first, *rest = (rf"\x{{{ord(character):x}}}" for character in marker[:length])
    if not rest:
        return f"/[^{first}]*/"
    unfinished, mismatch = "", f"[^{first}{rest[-1]}]"
    for character in reversed(rest[:-1]):
        unfinished = f"({character}{unfinished})?"
        mismatch = f"([^{first}{character}]|{character}{mismatch})"
    starts = f"({first}{unfinished})*"
    return f"/([^{first}]|{starts}{first}{mismatch})*{starts}/"
