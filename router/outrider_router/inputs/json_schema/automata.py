"""Takes the look-aheads out of a regular expression, by way of its finite automaton."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from outrider_router.inputs.json_schema.keywords import Budget, TooComplexError, UnenforceableError
from outrider_router.inputs.json_schema.regex_syntax import (
    ALL,
    START,
    Anchor,
    Chars,
    Choice,
    Look,
    Ranges,
    Regex,
    Repeat,
    Sequence,
    chars_to_rust_syntax,
    merged,
)

# A state is what the rest of the text must satisfy: any one of some sets of conditions. A condition
# is a tuple of expressions that the text must start with, or a state that it must not satisfy.
_State = frozenset[frozenset[Any]]
_NEVER: _State = frozenset()
_ALWAYS: _State = frozenset([frozenset()])
_MAX_STATES = 300
_MAX_CHARS = 20_000
_MAX_NESTING = 70  # Rust's parser allows 250 levels, and a group takes up to three


def plain_pattern(regex: Regex, budget: Budget) -> str:
    """An anchored pattern for the texts that have a match of `regex` at their very start."""
    classes = _character_classes(regex, budget)
    stepper = _Stepper(budget)
    states: list[_State] = [frozenset([frozenset([(regex,)])])]
    numbers: dict[_State, int] = {}  # but for the first, which alone is at the start
    table, accepting = [], []
    for number, state in enumerate(states):
        accepting.append(stepper.step(state, None, number == 0) == _ALWAYS)
        row = []
        for ranges in classes:
            following = stepper.step(state, ranges[0][0], number == 0)
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            row.append(numbers[following])
        table.append(row)
        if len(states) > _MAX_STATES:
            raise TooComplexError
    return _pattern_of(*_minimized(table, accepting, budget), classes, budget)


class _Stepper:
    """Derivatives: what is left to satisfy after one character, or after the end (None)."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._known: dict[tuple[Any, int | None, bool], _State] = {}

    def step(self, state: _State, code: int | None, at_start: bool) -> _State:
        result = _NEVER
        for conditions in state:
            met = _ALWAYS
            for condition in conditions:
                key = (condition, code, at_start)
                if key not in self._known:
                    self._known[key] = (
                        self._match(condition, code, at_start, ())
                        if isinstance(condition, tuple)
                        else _not(self.step(condition, code, at_start))
                    )
                met = self._both(met, self._known[key])
            result = _either(result, met)
        return result

    def _match(
        self, items: tuple[Any, ...], code: int | None, at_start: bool, looping: tuple[Any, ...]
    ) -> _State:
        """`looping` has the places that were reached without a character, to end empty loops."""
        self._budget.spend(1 + len(items) // 16 + len(looping) // 4)
        if not items:
            return _ALWAYS
        first, rest = items[0], items[1:]
        match first:
            case Chars(ranges):
                if code is None or not _has(ranges, code):
                    return _NEVER
                return frozenset([frozenset([rest])]) if rest else _ALWAYS
            case Anchor():
                holds = at_start if first is START else code is None
                return self._match(rest, code, at_start, looping) if holds else _NEVER
            case Sequence(inner):
                return self._match((*inner, *rest), code, at_start, looping)
            case Choice(inner):
                result = _NEVER
                for item in inner:
                    result = _either(result, self._match((item, *rest), code, at_start, looping))
                return result
            case Look(item, negated):
                seen = self._match((item,), code, at_start, ())
                after = self._match(rest, code, at_start, looping)
                return self._both(_not(seen) if negated else seen, after)
        if items in looping:
            return _NEVER
        item, least, most = (
            (first.item, first.least, first.most) if isinstance(first, Repeat) else first
        )
        result = _NEVER if least else self._match(rest, code, at_start, looping)
        if most == 0:
            return result
        again = (item, max(least - 1, 0), None if most is None else most - 1)
        return _either(result, self._match((item, again, *rest), code, at_start, (*looping, items)))

    def _both(self, left: _State, right: _State) -> _State:
        self._budget.spend(len(left) * len(right))
        return frozenset(a | b for a in left for b in right)


def _either(left: _State, right: _State) -> _State:
    return _ALWAYS if _ALWAYS in (left, right) else left | right


def _not(state: _State) -> _State:
    return _NEVER if state == _ALWAYS else frozenset([frozenset([state])]) if state else _ALWAYS


def _has(ranges: Ranges, code: int) -> bool:
    at = bisect_right(ranges, (code, 0x110000))
    return at > 0 and code <= ranges[at - 1][1]


def _sets_in(regex: Regex) -> Iterator[Ranges]:
    match regex:
        case Chars(source=str()):
            raise UnenforceableError("it has a Unicode property together with a look-around")
        case Look(behind=True):
            raise UnenforceableError("it has a look-behind that is not at its end")
        case Chars(ranges):
            yield ranges
        case Sequence(items) | Choice(items):
            for item in items:
                yield from _sets_in(item)
        case Repeat(item) | Look(item):
            yield from _sets_in(item)


def _character_classes(regex: Regex, budget: Budget) -> list[Ranges]:
    """The sets of characters that `regex` does not tell apart."""
    sets = list(dict.fromkeys([ALL, *_sets_in(regex)]))
    cuts = sorted({end for ranges in sets for low, high in ranges for end in (low, high + 1)})
    budget.spend(len(cuts) * len(sets))
    classes: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, beyond in pairwise(cuts):
        if _has(ALL, low):
            classes.setdefault(tuple(_has(s, low) for s in sets), []).append((low, beyond - 1))
    return [merged(ranges) for ranges in classes.values()]


def _minimized(
    table: list[list[int]], accepting: list[bool], budget: Budget
) -> tuple[list[list[int]], list[bool]]:
    """Moore's algorithm. The first state stays the first."""
    groups, count = list(map(int, accepting)), 0
    while True:
        budget.spend(len(table))
        numbers: dict[tuple[int, ...], int] = {}
        groups = [
            numbers.setdefault((group, *(groups[to] for to in row)), len(numbers))
            for group, row in zip(groups, table, strict=True)
        ]
        if len(numbers) == count:
            members = [groups.index(group) for group in range(count)]
            return [[groups[to] for to in table[m]] for m in members], [
                accepting[m] for m in members
            ]
        count = len(numbers)


def _pattern_of(
    table: list[list[int]], accepting: list[bool], classes: list[Ranges], budget: Budget
) -> str:
    """By eliminating states, those with the fewest paths through them first."""
    start, end = -1, -2
    # For each pair of states: the pattern that leads from one to the other, and its nesting.
    edges: dict[int, dict[int, tuple[str, int]]] = {start: {0: ("", 0)}}
    sources: dict[int, set[int]] = {state: set() for state in (end, *range(len(table)))}
    sources[0].add(start)
    for state, row in enumerate(table):
        leading: dict[int, list[tuple[int, int]]] = {}
        for ranges, to in zip(classes, row, strict=True):
            leading.setdefault(to, []).extend(ranges)
        edges[state] = {
            to: (chars_to_rust_syntax(merged(ranges)), 0) for to, ranges in leading.items()
        }
        if accepting[state]:
            edges[state][end] = ("", 0)
        for to in edges[state]:
            sources[to].add(state)
    left = list(range(len(table)))[::-1]
    while left:
        budget.spend(len(left) // 4)
        state = min(left, key=lambda s: len(sources[s] - {s}) * len(edges[s].keys() - {s}))
        left.remove(state)
        onward = edges.pop(state)
        loop, loop_depth = onward.pop(state, ("", -1))
        loop = loop and f"(?:{loop})*"
        for to in onward:
            sources[to].discard(state)
        for source in sorted(sources.pop(state) - {state}):
            before, before_depth = edges[source].pop(state)
            for to, (after, after_depth) in onward.items():
                path, depth = before + loop + after, max(before_depth, loop_depth + 1, after_depth)
                if other := edges[source].get(to):
                    path, depth = f"(?:{other[0]}|{path})", max(other[1], depth) + 1
                budget.spend()
                if len(path) > _MAX_CHARS or depth > _MAX_NESTING:
                    raise TooComplexError
                edges[source][to] = (path, depth)
                sources[to].add(source)
    return f"^{edges[start][end][0]}$" if end in edges[start] else f"^{chars_to_rust_syntax(())}$"
