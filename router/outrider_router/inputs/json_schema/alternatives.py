"""Splits a rewritten schema into alternatives of one type each, with no `$ref` or union on top."""

import json
from typing import Any

from outrider_router.inputs.json_schema.keywords import (
    TYPES,
    Budget,
    Node,
    Schema,
    TooComplexError,
    all_of,
)

_MAX_DEPTH = 32
_MAX_ALTERNATIVES = 256
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"minProperties", "maxProperties"},
}
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Alternative:
    """The values of one type that fit all of `nodes`."""

    def __init__(self, kind: str, nodes: list[Node]) -> None:
        self.kind = kind
        keywords = _KEYWORDS.get(kind, set())
        own = ({key: value for key, value in node.items() if key in keywords} for node in nodes)
        self.nodes = list(filter(None, own))
        enums = [node["enum"] for node in nodes if "enum" in node]
        self.values: list[Any] | None = None  # if they are listed; `nodes` apply to them too
        if enums:
            shared = set.intersection(*({_identity(one) for one in enum} for enum in enums))
            self.values = [v for v in enums[0] if _is_of(v, kind) and _identity(v) in shared]

    @property
    def schema(self) -> Node:
        listed = {} if self.values is None else {"enum": self.values}
        if len(self.nodes) > 1:
            return {"type": self.kind, "allOf": self.nodes, **listed}
        return {"type": self.kind, **(self.nodes[0] if self.nodes else {}), **listed}

    def each(self, keyword: str) -> list[Any]:
        return [node[keyword] for node in self.nodes if keyword in node]

    def member(self, name: str) -> Schema:
        """Patterns of keys are not read."""
        return all_of(
            [
                node.get("properties", {}).get(name, node.get("additionalProperties", True))
                for node in self.nodes
            ]
        )

    def item(self, index: int) -> Schema:
        return all_of(
            [
                (node.get("prefixItems", [])[index:] or [node.get("items", True)])[0]
                for node in self.nodes
            ]
        )


class SchemaSplitter:
    """Splits the schemas of one rewritten document, within a budget."""

    def __init__(self, root: Node, budget: Budget) -> None:
        self._definitions = {f"#/$defs/{name}": one for name, one in root.get("$defs", {}).items()}
        self._budget = budget
        self.has_read_one_of = False  # as if it were anyOf

    def alternatives(self, schema: Schema) -> list[Alternative]:
        found = []
        for nodes in self._conjunctions(schema, 0):
            kinds = set(TYPES).intersection(*(_types(node) for node in nodes))
            kinds -= {"integer"} if "number" in kinds else set()
            found += [Alternative(kind, nodes) for kind in sorted(kinds)]
        return [one for one in found if one.values != []]

    def standalone(self, schema: Node) -> Node:
        """With the definitions that it refers to."""
        used: dict[str, Schema] = {}
        queue: list[Any] = [schema]
        for value in queue:
            self._budget.spend()
            if isinstance(value, list):
                queue += [one for one in value if isinstance(one, dict | list)]
            elif isinstance(value, dict):
                queue += [one for one in value.values() if isinstance(one, dict | list)]
                reference = str(value.get("$ref"))
                if reference in self._definitions and reference not in used:
                    used[reference] = self._definitions[reference]
                    queue.append(used[reference])
        definitions = {reference.rpartition("/")[2]: one for reference, one in used.items()}
        return schema | {"$defs": definitions} if used else schema

    def _conjunctions(self, schema: Schema, depth: int) -> list[list[Node]]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        self._budget.spend()
        if depth > _MAX_DEPTH:
            raise TooComplexError
        self.has_read_one_of |= "oneOf" in schema
        unions = [[member] for member in schema.get("allOf", ())]
        unions += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        unions += [[self._definitions[schema["$ref"]]]] if "$ref" in schema else []
        found = [[schema]]
        for members in unions:
            options = [one for member in members for one in self._conjunctions(member, depth + 1)]
            if min(len(found), len(options)) > 1 and len(found) * len(options) > _MAX_ALTERNATIVES:
                raise TooComplexError
            found = [[*nodes, *more] for nodes in found for more in options]
        return found


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "number")


def _types(node: Node) -> set[str]:
    given = node.get("type", TYPES)
    names = {given} if isinstance(given, str) else set(given)
    return names | {"integer"} if "number" in names else names


def _is_of(value: Any, kind: str) -> bool:
    if kind == "integer":
        return type_of(value) == "number" and value == int(value)
    return type_of(value) == kind


def _identity(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
