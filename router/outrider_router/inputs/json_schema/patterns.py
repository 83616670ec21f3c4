"""Rewrites a schema's patterns for llguidance, which has no look-around."""

from outrider_router.inputs.json_schema.automata import plain_pattern
from outrider_router.inputs.json_schema.keywords import Budget, TooComplexError
from outrider_router.inputs.json_schema.regex_syntax import (
    ALL,
    END,
    START,
    Anchor,
    Chars,
    Choice,
    Look,
    OtherDialectError,
    Regex,
    Repeat,
    Sequence,
    parse,
    to_rust_syntax,
)

_ANYTHING = Repeat(Chars(ALL), 0, None)


def combined(matching: list[str], not_matching: list[str]) -> str:
    """One pattern for the texts that match all of the first and none of the second."""
    if len(matching) == 1 and not not_matching:
        return matching[0]
    kinds = (("=", matching), ("!", not_matching))
    return "^" + "".join(rf"(?{kind}[\s\S]*(?:{p}))" for kind, each in kinds for p in each)


def one_of_strings(strings: list[str]) -> str:
    spelled = ("".join(c if c.isalnum() else f"\\u{{{ord(c):x}}}" for c in s) for s in strings)
    return f"^(?:{'|'.join(spelled)})$" if strings else "[]"


class PatternRewriter:
    """Removes look-arounds. A pattern that it cannot parse is left to llguidance."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._known: dict[str, list[str]] = {}

    def conjunction(self, pattern: str) -> list[str]:
        """Patterns that a text must all match. That is far cheaper than a `single` one."""
        if pattern not in self._known:
            regex = self._parse(pattern)
            self._known[pattern] = list(map(self._plain, _conjuncts(regex))) if regex else [pattern]
        return self._known[pattern]

    def single(self, pattern: str) -> str:
        regex = self._parse(pattern)
        return self._plain(regex) if regex else pattern

    def _parse(self, pattern: str) -> Regex | None:
        try:
            self._budget.spend(2 * len(pattern))
            return parse(pattern)
        except (OtherDialectError, TooComplexError):
            return None

    def _plain(self, regex: Regex) -> str:
        if _is_plain(regex, first=True, last=True):
            return to_rust_syntax(regex)
        if isinstance(regex, Sequence) and regex.items[:1] == [START]:
            return plain_pattern(regex, self._budget)
        return plain_pattern(Sequence([_ANYTHING, regex]), self._budget)


def _conjuncts(regex: Regex) -> list[Regex]:
    """A look-around right at an anchor is a condition of its own on the whole text."""
    if not isinstance(regex, Sequence):
        return [regex]
    items, conditions = list(regex.items), list[Regex]()
    while items[:1] == [START] and len(items) > 1 and isinstance(look := items[1], Look):
        if look.behind:
            break
        conditions.append(Sequence([START, look if look.negated else look.item]))
        del items[1]
    while items[-1:] == [END] and len(items) > 1 and isinstance(look := items[-2], Look):
        if not look.behind:
            break
        ending = Look(Sequence([_ANYTHING, look.item, END]), negated=True)
        conditions.append(Sequence([START, ending] if look.negated else [look.item, END]))
        del items[-2]
    return [*conditions, Sequence(items)]


def _is_plain(regex: Regex, *, first: bool, last: bool) -> bool:
    """llguidance takes anchors only at a pattern's two ends."""
    match regex:
        case Anchor():
            return first if regex is START else last
        case Sequence(items):
            return all(
                _is_plain(item, first=first and at == 0, last=last and at == len(items) - 1)
                for at, item in enumerate(items)
            )
        case Choice(items):
            return all(_is_plain(item, first=first, last=last) for item in items)
        case Repeat(item):
            return _is_plain(item, first=False, last=False)
    return isinstance(regex, Chars)
