"""Reasoning about normalized schemas: what they allow, what they exclude, whether they overlap."""

import json
from itertools import pairwise
from typing import Any

from outrider_router.inputs.json_schema.keywords import (
    TYPES,
    Budget,
    Node,
    Schema,
    TooComplexError,
    UnenforceableError,
    all_of,
    any_of,
)
from outrider_router.inputs.json_schema.patterns import combined, one_of_strings

_MAX_DEPTH = 16
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
# For each bound: the type that it applies to, its opposite, and what that adds to the value.
_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class SchemaLogic:
    """Answers questions about the schemas of one document, within a budget."""

    def __init__(self, definitions: dict[str, Schema], budget: Budget) -> None:
        self._definitions = definitions
        self._budget = budget

    def conjuncts(self, *schemas: Schema) -> list[Node]:
        """The schemas, and all that they bring in by `$ref` and `allOf`."""
        nodes: list[Node] = []
        queue, seen = list(schemas), set()
        for schema in queue:
            self._budget.spend()
            if schema is False:
                nodes.append({"type": []})
            elif schema is not True:
                nodes.append(schema)
                queue += schema.get("allOf", ())
                if (name := schema.get("$ref")) is not None and name not in seen:
                    seen.add(name)
                    queue.append(self._definitions[name])
        return nodes

    def finite_values(self, schema: Schema, depth: int = 0) -> list[Any] | None:
        """A list that has every value that fits, if one is known. It may have others too."""
        for node in self.conjuncts(schema):
            if "enum" in node:
                self._budget.spend_on_copies(node["enum"])
                return list(_by_identity(node["enum"]).values())
            if set(node.get("type", TYPES)) <= {"boolean", "null"}:
                return [v for v in (True, False, None) if _type_of(v) in node["type"]]
            if (members := node.get("anyOf") or node.get("oneOf")) and depth < _MAX_DEPTH:
                lists = [self.finite_values(member, depth + 1) for member in members]
                if None not in lists:
                    return list(_by_identity([v for each in lists for v in each or ()]).values())
        return None

    def disjoint(self, left: list[Node], right: list[Node], depth: int = 0) -> bool:
        """Whether it can be shown that no value fits all of these conjuncts."""
        both = [*left, *right]
        enums = [node["enum"] for node in both if "enum" in node]
        self._budget.spend(len(both) + len(required_keys(both)) // 4)
        self._budget.spend_on_copies(enums, 4)
        types = set(TYPES).intersection(*map(_types, both))
        if not types or (enums and not set.intersection(*(set(_by_identity(e)) for e in enums))):
            return True
        if depth > 3:
            return False
        for key in dict.fromkeys(required_keys(both)) if types == {"object"} else ():
            sides = (self.conjuncts(*(_property(n, key) for n in side)) for side in (left, right))
            if self.disjoint(next(sides), next(sides), depth + 1):
                return True
        return any(
            all(self.disjoint(self.conjuncts(member), other, depth + 1) for member in members)
            for side, other in ((left, right), (right, left))
            for node in side
            if (members := node.get("anyOf") or node.get("oneOf"))
        )

    def negation(self, schema: Schema, depth: int = 0) -> Schema:
        """A schema for exactly the values that do not fit."""
        if isinstance(schema, bool):
            return not schema
        if depth > _MAX_DEPTH:
            raise TooComplexError
        self._budget.spend(8 * len(schema))
        return any_of(
            [way for key in schema for way in self._ways_to_break(key, schema, depth + 1)]
        )

    def _ways_to_break(self, key: str, node: Node, depth: int) -> list[Schema]:
        value = node[key]
        self._budget.spend_on_copies(value)
        if key in _OPPOSITES:
            kind, opposite, step = _OPPOSITES[key]
            return [{"type": [kind], opposite: value + step}]
        match key:
            case "type" if "number" in value or "integer" not in value:
                others = sorted(TYPES - {*value, "integer"})
                return [{"type": others}] if others else []
            case "enum":
                return _other_values(value)
            case "pattern":
                return [{"type": ["string"], "pattern": combined([], [value])}]
            case "required":
                return [without_key(name) for name in value]
            case "properties":
                broken = {name: self.negation(inner, depth) for name, inner in value.items()}
                return [
                    {"type": ["object"], "properties": {name: inner}, "required": [name]}
                    for name, inner in broken.items()
                    if inner is not False
                ]
            case "not":
                return [value]
            case "$ref":
                return [self.negation(self._definitions[value], depth)]
            case "allOf":
                return [self.negation(member, depth) for member in value]
            case "anyOf":
                return [all_of([self.negation(member, depth) for member in value])]
            case "additionalProperties" | "items" if value is True:
                return []
        raise UnenforceableError(f"no grammar is the opposite of this {key}")


def required_keys(nodes: list[Node]) -> list[str]:
    return [key for node in nodes for key in node.get("required", ())]


def without_key(name: str) -> Node:
    return {"type": ["object"], "properties": {name: False}}


def are_distinct(values: list[Any]) -> bool:
    return len(_by_identity(values)) == len(values)


def _by_identity(values: list[Any]) -> dict[Any, Any]:
    """As JSON Schema compares them: 1 is 1.0, and is not true."""

    def identity(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(identity, value))
        if isinstance(value, dict):
            return frozenset((key, identity(item)) for key, item in value.items())
        return json.dumps(value).encode() if isinstance(value, bool) else value

    return {identity(value): value for value in values}


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _types(node: Node) -> set[str]:
    """With integers counted as numbers."""
    types = {"number" if name == "integer" else name for name in node.get("type", TYPES)}
    return types & set(map(_type_of, node["enum"])) if "enum" in node else types


def _property(node: Node, key: str) -> Schema:
    other = True if "patternProperties" in node else node.get("additionalProperties", True)
    schema: Schema = node.get("properties", {}).get(key, other)
    return schema


def _other_values(values: list[Any]) -> list[Schema]:
    kinds = set(map(_type_of, values))
    if kinds & {"array", "object"}:
        raise UnenforceableError("no grammar excludes one array or object")
    ways: list[Schema] = [{"type": sorted(TYPES - kinds - {"integer"})}]
    if "boolean" in kinds:
        ways += [{"enum": [b]} for b in (True, False) if not any(v is b for v in values)]
    if strings := [value for value in values if isinstance(value, str)]:
        ways.append({"type": ["string"], "pattern": combined([], [one_of_strings(strings)])})
    if numbers := sorted({value for value in values if _type_of(value) == "number"}):
        for low, high in pairwise([None, *numbers, None]):
            bounds = {"exclusiveMinimum": low, "exclusiveMaximum": high}
            ways.append({"type": ["number"]} | {k: v for k, v in bounds.items() if v is not None})
    return ways
