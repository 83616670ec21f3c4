"""What a custom tool's grammar allows us to do with it."""

import re
from collections.abc import Iterator

from outrider_router.inputs.json_schema.keywords import UnenforceableError
from outrider_router.inputs.json_schema.regex_syntax import (
    Chars,
    Choice,
    OtherDialectError,
    Regex,
    Repeat,
    Sequence,
    parse,
)
from outrider_router.inputs.structured_output.grammar import Subgrammar

_REGEX = r"/(?:\\.|[^/\\\n])+/"
_ONE_REGEX = re.compile(rf"\s*start:\s*({_REGEX})\s*")
_IGNORED = r"(?://|#|%import|%ignore|->)[^\n]*"
_SYMBOL = re.compile(
    rf'{_IGNORED}|(^[ \t]*[?!]?[\w.-]+(?:\[[^\]\n]*\])?[ \t]*:|"(?:\\.|[^"\\\n])*"|{_REGEX}'
    r"|\{[\d, ]*\}|[\w-]+|[][()|?*])",
    re.MULTILINE,
)


def as_pattern(grammar: Subgrammar) -> str | None:
    """The JSON Schema `pattern` of a grammar that is one regex."""
    match = _ONE_REGEX.fullmatch(grammar.get("lark_grammar", ""))
    return f"^(?:{match[1][1:-1]})$" if match else None


def may_run_into(grammar: Subgrammar, character: str) -> bool:
    """Whether its last lexeme could take `character`, so that an end tag would never end it."""
    definitions: dict[str, list[str]] = {}
    body: list[str] = []
    for symbol in filter(None, _SYMBOL.findall(grammar.get("lark_grammar", ""))):
        if symbol.endswith(":"):
            body = definitions[re.findall(r"[\w-]+", symbol)[0]] = []
        else:
            body.append(symbol)
    reached, seen = ["start"], {"start"}
    for name in reached:
        last = _last_symbols(reversed(definitions.get(name, ())))[0]
        reached += last - seen
        seen |= last
    return any(_has_character(one[1:-1], character) for one in seen if one.startswith("/"))


def _last_symbols(backwards: Iterator[str]) -> tuple[set[str], bool]:
    """What a rule or a group may end with, and whether it may be empty. A named rule may not."""
    last: set[str] = set()
    may_be_empty, is_at_end, is_optional = False, True, False
    for symbol in backwards:
        if symbol in ("(", "["):
            break
        if symbol == "|":
            may_be_empty, is_at_end = may_be_empty or is_at_end, True
        elif symbol in ("?", "*") or symbol.startswith("{"):
            is_optional = True
        else:
            inner, is_empty = _last_symbols(backwards) if symbol in ")]" else ({symbol}, False)
            last |= inner if is_at_end else set()
            is_at_end &= is_optional or is_empty or symbol == "]"
            is_optional = False
    return last, may_be_empty or is_at_end


def _has_character(source: str, character: str) -> bool:
    try:
        nodes: list[Regex] = [parse(source)]
    except (OtherDialectError, UnenforceableError):
        return True
    for node in nodes:
        if isinstance(node, Sequence | Choice):
            nodes += node.items
        elif isinstance(node, Repeat):
            nodes.append(node.item)
        elif isinstance(node, Chars) and (
            node.source or any(low <= ord(character) <= high for low, high in node.ranges)
        ):
            return True
    return False
