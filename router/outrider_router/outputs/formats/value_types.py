"""The types that a tool's schema allows an argument, for formats that write values untyped."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})
_ALL = ANY_TYPE | {"integer"}  # in a walk, "number" never comes without "integer"
_TYPE_OF = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_MAX_NODES = 256  # references may form a cycle; what lies past this many may have any type


def argument_types(parameters: Any, key: str) -> frozenset[str]:
    """Some of `ANY_TYPE`, in which an integer is a number. All, if the schema does not say."""
    types = _SchemaWalk(parameters).types(parameters, key)
    return frozenset("number" if one == "integer" else one for one in types) or ANY_TYPE


def allows_fractions(parameters: Any, key: str) -> bool:
    """Whether the argument may be a number that is no integer."""
    return "number" in _SchemaWalk(parameters).types(parameters, key)


def json_type(value: object) -> str:
    return _TYPE_OF.get(type(value), "number")


class _SchemaWalk:
    """Follows references and combinations within one schema, which need not be valid."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._nodes_left = _MAX_NODES

    def types(self, node: Any, key: str | None) -> frozenset[str]:
        """Those of `node` or, with a `key`, those of that property of it."""
        self._nodes_left -= 1
        if not isinstance(node, Mapping) or self._nodes_left < 0:
            return _ALL
        types = _own_types(node) if key is None else self.types(_property(node, key), None)
        if isinstance(reference := node.get("$ref"), str):
            types &= self.types(self._resolve(reference), key)
        for part in _list(node, "allOf"):
            types &= self.types(part, key)
        for keyword in ("anyOf", "oneOf"):
            options = [self.types(option, key) for option in _list(node, keyword)]
            if key is not None:  # an option that lacks the property says nothing about it
                options = [option for option in options if option != _ALL]
            if options:
                types &= frozenset().union(*options)
        return types | {"null"} if key is None and node.get("nullable") is True else types

    def _resolve(self, reference: str) -> Any:
        node = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            name = step.replace("~1", "/").replace("~0", "~")
            node = node.get(name) if isinstance(node, Mapping) else None
        return node


def _own_types(node: Mapping[str, Any]) -> frozenset[str]:
    names = {str(name).lower() for name in _list(node, "type") or [node.get("type")]}
    values = [node["const"]] if "const" in node else _list(node, "enum")
    types = _ALL
    for allowed in (names, set(map(json_type, values))):
        types &= _ALL & (allowed | {"integer"} if "number" in allowed else allowed) or _ALL
    return types


def _property(node: Mapping[str, Any], key: str) -> Any:
    properties = node.get("properties")
    if isinstance(properties, Mapping) and key in properties:
        return properties[key]
    return node.get("additionalProperties")


def _list(node: Mapping[str, Any], keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []
