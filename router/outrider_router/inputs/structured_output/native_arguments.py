"""The grammar of a call's arguments in the syntaxes that are not JSON."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from outrider_router.inputs.json_schema.alternatives import Alternative, SchemaSplitter
from outrider_router.inputs.json_schema.keywords import Budget, Node, Schema, all_of
from outrider_router.inputs.structured_output.grammar import quoted
from outrider_router.inputs.structured_output.lark import LarkWriter, either
from outrider_router.inputs.structured_output.strings import string_conditions

_BARE_KEY = r"""/[^\s\x00-\x1f<>"'=:,(){}\[\]\\]{1,64}/"""
_USUAL_KEY = re.compile(r"[\w-]{1,64}")  # which every parser reads back as it was written
_MAX_UNORDERED_KEYS = 64  # the bits of a rule's parameter


class _Member(NamedTuple):
    rule: str
    is_required: bool


# Writes one member from its name (None if unlisted), its key's lexeme and its value's schema.
MemberWriter = Callable[[str | None, str, Schema], str | None]


class NativeArguments(ABC):
    """Writes the rules for one function's arguments, from its rewritten schema."""

    def __init__(self, writer: LarkWriter, schema: Node, budget: Budget) -> None:
        self._writer = writer
        self._schema = schema
        self._budget = budget
        self._splitter = SchemaSplitter(schema, budget)
        self._is_exact = True
        self._raw_input: str | None = None

    @property
    def is_exact(self) -> bool:
        """After `rule`: whether all that it allows fits the schema, once it is parsed."""
        return self._is_exact and not self._splitter.has_read_one_of

    def rule(self, raw_input: str | None = None) -> str | None:
        """None if no arguments fit. `raw_input` is a grammar for the text of any string."""
        self._raw_input = raw_input
        objects = [one for one in self._splitter.alternatives(self._schema) if one.kind == "object"]
        self._is_exact &= all(one.values is None for one in objects)
        options = [rule for one in objects if (rule := self._arguments(one)) is not None]
        return self._writer.rule(either(options)) if options else None

    @abstractmethod
    def _arguments(self, arguments: Alternative) -> str | None: ...

    def _members(
        self,
        node: Alternative,
        write: MemberWriter,
        separator: str,
        spell_key: Callable[[str], str] = quoted,
        any_key: str = _BARE_KEY,
    ) -> str | None:
        """An object's members, in any order: templates sort them, or keep the model's."""
        required = dict.fromkeys(name for names in node.each("required") for name in names)
        listed = dict.fromkeys([*(name for one in node.each("properties") for name in one)])
        has_patterns = bool(node.each("patternProperties"))
        if has_patterns or node.each("minProperties") or node.each("maxProperties"):
            self._is_exact = False
        members = []
        for name in listed | required:
            self._budget.spend()
            self._is_exact &= _USUAL_KEY.fullmatch(name) is not None
            schema = True if has_patterns and name not in listed else node.member(name)
            if (rule := write(name, spell_key(name), schema)) is not None:
                members.append(_Member(self._writer.rule(rule), name in required))
            elif name in required:
                return None
        others = all_of(node.each("additionalProperties"))
        other = None
        if has_patterns or others is not False:
            taken = f" & ~{either(map(spell_key, listed | required))}" if listed or required else ""
            key = self._writer.terminal(any_key + taken)
            other = write(None, key, has_patterns or others)
        order = _in_order if len(members) > _MAX_UNORDERED_KEYS else _in_any_order
        return order(self._writer, members, other and self._writer.rule(other), separator)

    def _string_conditions(self, string: Alternative) -> list[str]:
        conditions, is_exact = string_conditions(string)
        self._is_exact &= is_exact
        return conditions

    def _json(self, value: Alternative) -> str:
        options = self._schema.get("x-guidance", {})
        schema = self._splitter.standalone(value.schema) | {"x-guidance": options}
        return self._writer.subgrammar({"json_schema": schema})


def constants(value: Alternative) -> list[str]:
    """A boolean's or null's spellings. Templates write JSON's or Python's."""
    every: list[Any] = [None] if value.kind == "null" else [True, False]
    values = every if value.values is None else value.values
    return [quoted(text) for one in values for text in (json.dumps(one), repr(one))]


def _in_any_order(
    writer: LarkWriter, members: list[_Member], other: str | None, separator: str
) -> str:
    """The parameter of the rule for the rest has a bit for each member that has been written."""
    members = sorted(members, key=lambda member: not member.is_required)
    count, rest = sum(member.is_required for member in members), writer.new_name()
    if not members:
        return f"({other} ({separator} {other})*)?" if other else ""
    first = [f"{member.rule} {rest}::{1 << bit:#x}" for bit, member in enumerate(members)]
    later = [
        f"{separator} {member.rule} {rest}::set_bit({bit}) %if bit_clear({bit})"
        for bit, member in enumerate(members)
    ]
    if other:
        first.append(f"{other} {rest}::0x0")
        later.append(f"{separator} {other} {rest}::_")
    later.append(f'"" %if is_ones([0:{count}])' if count else '""')
    writer.define(f"{rest}::_", "\n | ".join(later))
    return writer.rule(" | ".join(first)) + ("" if count else "?")


def _in_order(writer: LarkWriter, members: list[_Member], other: str | None, separator: str) -> str:
    rest = f"({separator} {other})*" if other else '""'
    whole = f"({other} {rest})?" if other else '""'
    for rule, is_required in reversed(members):
        whole = writer.rule(f"{rule} {rest}" + ("" if is_required else f" | {whole}"))
        rest = writer.rule(f"({separator} {rule}){'' if is_required else '?'} {rest}")
    return whole
