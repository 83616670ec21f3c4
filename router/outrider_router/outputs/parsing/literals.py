"""Reads JSON, Python literals and Gemma's notation, and writes them as JSON while they arrive."""

import re
import sys
from collections.abc import Callable
from json.encoder import encode_basestring

import regex

from outrider_router.outputs.parsing.stream import (
    END,
    SENTINELS,
    Delimiter,
    MalformedCallError,
    Reader,
    TextStream,
)

CONSTANTS = {"true": "true", "false": "false", "null": "null"}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_MAX_DEPTH = 128
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CALL = "call"  # in place of a closing bracket: keyword arguments
_KEY, _COLON, _VALUE, _COMMA = range(4)  # what comes next, unless a closing bracket does

_SPACE = re.compile(r"[ \t\r\n]+")
_WORD = re.compile(r"[\w.+-]{0,1024}")
_BARE_KEY = re.compile(rf"""[^:=,(){{}}\[\]"\n{SENTINELS}]{{0,256}}""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ESCAPE = regex.compile(
    r"""\\(?:(["\\/bfnrt]|u(?i:[0-9a-cef]%{3}|d[0-7]%%|d[89ab]%%(?-i:\\u)d[c-f]%%))"""  # JSON's
    r"""|'|x(%%)|U(%{8}))""".replace("%", "[0-9a-fA-F]")
)
_STRING_STOPS = {quote: re.compile(rf"[{quote}\\{END}]").search for quote in "\"'"}
_TRIPLE = {quote: regex.compile(quote * 3) for quote in "\"'"}
_ENDS_AN_ARGUMENT = regex.compile(
    r". (?:, [\w-]{1,256} =|,? \) (?:, [\w.-]{1,256}\(|,? \]? [SENTINELS]|\] <))".replace(
        " ", r"\s{0,64}+"
    ).replace("SENTINELS", SENTINELS)
)


def escaped(text: str) -> str:
    """As the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


class LiteralReader:
    """Reads one value, and raises `MalformedCallError` at the first thing that cannot be in it.

    It mends what has only one meaning: a trailing comma, a raw line break, an unknown escape.
    """

    def __init__(
        self,
        stream: TextStream,
        write: Callable[[str], object],
        *,
        keeps_space: bool = False,
        marked_quote: Delimiter | None = None,
        unescaped_quotes: bool = False,
    ) -> None:
        self._stream, self._write = stream, write
        self._keeps_space = keeps_space
        self._marked_quote = marked_quote
        self._unescaped_quotes = unescaped_quotes

    def value(self) -> Reader[None]:
        return self._read([], _VALUE)

    def keyword_arguments(self) -> Reader[None]:
        """Those after an opening parenthesis, as an object."""
        self._write("{")
        return self._read([_CALL], _KEY)

    def _read(self, closers: list[str], expected: int) -> Reader[None]:
        stream, write, marked = self._stream, self._write, self._marked_quote
        comma, colon = (",", ":") if self._keeps_space else (", ", ": ")
        held = ""  # a comma and white space, until it is known that a value follows
        while closers or expected != _COMMA:
            while stream.at == len(stream.text):
                yield
            character, closer = stream.text[stream.at], closers[-1] if closers else ""
            if character in " \t\r\n":
                space = _SPACE.match(stream.text, stream.at)[0]  # type: ignore[index]
                stream.at += len(space)
                held = (held + space)[:256] if self._keeps_space else held
            elif character == (")" if closer == _CALL else closer):
                is_object = closer in ("}", _CALL)
                if is_object and expected in (_COLON, _VALUE):
                    raise MalformedCallError
                stream.at += 1
                closers.pop()
                write(held.removeprefix(comma) + ("}" if is_object else "]"))
                held, expected = "", _COMMA
            elif expected == _COMMA:
                if character != ",":
                    raise MalformedCallError
                stream.at += 1
                held, expected = comma, _KEY if closer in ("}", _CALL) else _VALUE
            elif expected == _COLON:
                if character != ("=" if closer == _CALL else ":"):
                    raise MalformedCallError
                stream.at += 1
                write(held + colon)
                held, expected = "", _VALUE
            elif character in _BRACKETS and expected == _VALUE and len(closers) < _MAX_DEPTH:
                stream.at += 1
                closers.append(_BRACKETS[character])
                write(held + ("{" if character == "{" else "["))
                held, expected = "", _KEY if character == "{" else _VALUE
            else:
                if held:
                    write(held)
                if character in "\"'":
                    yield from self._quoted(character, is_argument=closer == _CALL)
                elif marked and marked.first_character.match(character):
                    yield from self._marked(marked)
                else:
                    yield from self._word(is_key=expected == _KEY)
                held, expected = "", _COLON if expected == _KEY else _COMMA

    def _word(self, *, is_key: bool) -> Reader[None]:
        stream, pattern = self._stream, _BARE_KEY if is_key else _WORD
        while (match := pattern.match(stream.text, stream.at)) and match.end() == len(stream.text):
            yield
        word = match[0] if match else ""
        if not word or not (is_key or word in CONSTANTS or _NUMBER.fullmatch(word)):
            raise MalformedCallError
        stream.at += len(word)
        self._write(encode_basestring(word.rstrip()) if is_key else CONSTANTS.get(word, word))

    def _marked(self, quote: Delimiter) -> Reader[None]:
        stream, write = self._stream, self._write
        match = yield from stream.look(quote.pattern)
        if match and match[0] != END:
            stream.at = match.end()
            write('"')
            match = yield from stream.copy_until(quote, lambda text: write(escaped(text)))
        if not match or match[0] == END:
            raise MalformedCallError
        stream.at = match.end()
        write('"')

    def _quoted(self, quote: str, *, is_argument: bool) -> Reader[None]:
        stream, write, search = self._stream, self._write, _STRING_STOPS[quote]
        may_hold_quotes = is_argument and self._unescaped_quotes
        is_triple = is_argument and (yield from stream.look(_TRIPLE[quote]))
        stream.at += 3 if is_triple else 1
        write('"')
        while True:
            text, at = stream.text, stream.at
            stop = search(text, at)
            stream.at = end = stop.start() if stop else len(text)
            if end > at:
                write(encode_basestring(stream.spelled(text[at:end]))[1:-1])
            if stop is None:
                yield
            elif stop[0] == "\\":
                yield from self._escape()
            elif stop[0] == END:
                raise MalformedCallError
            elif (is_triple or may_hold_quotes) and not (
                yield from stream.look(_TRIPLE[quote] if is_triple else _ENDS_AN_ARGUMENT)
            ):
                stream.at += 1
                write(escaped(quote))
            else:
                stream.at += 3 if is_triple else 1
                write('"')
                return

    def _escape(self) -> Reader[None]:
        stream = self._stream
        match = yield from stream.look(_ESCAPE)
        code = int(match[2] or match[3] or "27", 16) if match else 0
        if match is None or code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
            stream.at += 1
            self._write("\\\\")
        else:
            stream.at = match.end()
            self._write(match[0] if match[1] else escaped(chr(code)))


def literal_as_json(text: str) -> str | None:
    """None unless `text` is one whole value."""
    stream, pieces = TextStream({}), list[str]()
    stream.append(text.strip() + END)
    try:
        next(LiteralReader(stream, pieces.append, keeps_space=True).value(), None)
    except MalformedCallError:
        return None
    return "".join(pieces) if stream.take_rest() == END else None
