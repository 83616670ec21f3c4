"""The grammar of arguments that are literals like JSON's: Python's, and Gemma 4's."""

import json
import re
from abc import abstractmethod
from functools import partial
from typing import Any

from outrider_router.inputs.json_schema.alternatives import Alternative
from outrider_router.inputs.json_schema.keywords import Budget, Node, Schema
from outrider_router.inputs.structured_output.grammar import quoted
from outrider_router.inputs.structured_output.lark import LarkWriter, either
from outrider_router.inputs.structured_output.native_arguments import NativeArguments, constants
from outrider_router.inputs.structured_output.strings import string_conditions

_NOTHING = r"/[^\s\S]/"
_COMMA = '"," " "?'
_COLON = '":" " "?'
_KEYWORD = "/[A-Za-z0-9_-]{1,64}/"
_NEEDS_QUOTES = re.compile(r"""[:=,(){}\[\]"'\n]|^\s|\s$|^$""")
_QUOTED_KEY = r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""


class _LiteralGrammar(NativeArguments):
    """Lists and objects in JSON's brackets. A subclass has the strings and the keys."""

    def __init__(self, writer: LarkWriter, schema: Node, budget: Budget) -> None:
        super().__init__(writer, schema, budget)
        self._rules: dict[str, str | None] = {}

    @abstractmethod
    def _string(self, string: Alternative) -> str: ...

    @abstractmethod
    def _pairs(self, node: Alternative) -> str | None:
        """What is between an object's braces."""

    def _pair(self, sign: str, _name: str | None, key: str, schema: Schema) -> str | None:
        value = self._value(schema)
        return value and f"{key} {sign} {value}"

    def _value(self, schema: Schema) -> str | None:
        """None if nothing fits. The rule is named first, since a schema may refer to itself."""
        self._budget.spend_on_copies(schema)
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = name = self._writer.new_name()
            options = list(filter(None, map(self._typed, self._splitter.alternatives(schema))))
            self._writer.define(name, either(options or [_NOTHING]))
            self._rules[key] = name if options else None
        return self._rules[key]

    def _typed(self, value: Alternative) -> str | None:
        if value.kind in ("boolean", "null"):
            return either(constants(value))
        if value.kind == "string":
            return self._string(value)
        if value.kind not in ("array", "object"):
            return self._json(value)
        if value.values is not None:
            self._is_exact &= not value.nodes
            return either(self._value(_schema_of(one)) or _NOTHING for one in value.values)
        if value.kind == "array":
            return self._array(value)
        pairs = self._pairs(value)
        return None if pairs is None else f'"{{" {pairs} "}}"'

    def _array(self, array: Alternative) -> str | None:
        least = max(array.each("minItems"), default=0)
        most = min(array.each("maxItems"), default=None)
        items: list[str] = []  # the last stands for all that follow it
        for index in range(max([1, *map(len, array.each("prefixItems"))]) + 1):
            if index == most or (item := self._value(array.item(index))) is None:
                most = index
                break
            items.append(f"{_COMMA} {item}" if index else item)
        if most is not None and least > most:
            return None
        rest = '""'
        if most != len(items):
            repeated = items.pop()
            limit = "" if most is None else most - len(items)
            rest = f"({repeated}){{{max(least - len(items), 0)},{limit}}}"
        for index, item in reversed(list(enumerate(items))):
            rest = self._writer.rule(f"({item} {rest})" + "?" * (index >= least))
        return f'"[" {rest} "]"'


class PythonGrammar(_LiteralGrammar):
    """Keyword arguments, with the closing parenthesis."""

    def _arguments(self, arguments: Alternative) -> str | None:
        keywords = self._members(arguments, partial(self._pair, '"="'), _COMMA, _key, _KEYWORD)
        return None if keywords is None else f'{keywords} ")"'

    def _pairs(self, node: Alternative) -> str | None:
        return self._members(
            node,
            partial(self._pair, _COLON),
            _COMMA,
            lambda name: either([quoted(quoted(name)), quoted(repr(name))]),
            _QUOTED_KEY,
        )

    def _string(self, string: Alternative) -> str:
        """As in JSON or in single quotes, where only a string with no conditions has escapes."""
        conditions, are_complete = string_conditions(string)
        if not are_complete:
            return self._json(string)
        text = r"""/([^'\\\x00-\x1f]|\\[\\'"nrt])*/"""
        if conditions:
            text = " & ".join([*conditions, r"/[^'\\\x00-\x1f]*/"])
        return either([self._json(string), self._writer.terminal(f""""'" ({text}) "'" """)])


class MarkedStringGrammar(_LiteralGrammar):
    """An object with bare keys, whose strings are raw text between two markers."""

    def __init__(self, writer: LarkWriter, schema: Node, budget: Budget, quote: str) -> None:
        super().__init__(writer, schema, budget)
        self._quote = quote

    def _arguments(self, arguments: Alternative) -> str | None:
        pairs = self._pairs(arguments)
        return None if pairs is None else f'"{{" {pairs} "}}"'

    def _pairs(self, node: Alternative) -> str | None:
        return self._members(node, partial(self._pair, _COLON), _COMMA, _key)

    def _string(self, string: Alternative) -> str:
        quote = self._writer.literal(self._quote)
        if self._raw_input:
            return f"{quote} {self._raw_input} {quote}"
        return f"{quote} {self._writer.text_until(self._quote, self._string_conditions(string))}"


def _key(name: str) -> str:
    return quoted(quoted(name) if _NEEDS_QUOTES.search(name) else name)


def _schema_of(value: Any) -> Node:
    """One that only `value` fits, with lists and objects spelled out."""
    if isinstance(value, list):
        items = list(map(_schema_of, value))
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        properties = {key: _schema_of(inner) for key, inner in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}
    return {"enum": [value]}
