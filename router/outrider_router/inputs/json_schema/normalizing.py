"""Brings a schema of any draft, or of OpenAPI, into one spelling.

The result is draft 2020-12 with only the keywords that restrict a value, each well formed. `type`
is a list, `const` is an `enum`, and `$ref` is a key of one flat table of definitions.
"""

import json
from contextlib import suppress
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from outrider_router.inputs.json_schema.keywords import (
    FORMATS,
    TYPES,
    KeywordError,
    Node,
    Schema,
    TooComplexError,
    UnenforceableError,
    any_of,
)

_SCHEMAS = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then"} | {
    "else",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = {
    f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties", "Contains")
}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {*_SCHEMAS, *_LISTS, *_MAPS, *_COUNTS, *_NUMBERS} | {
    *("type", "enum", "const", "required", "dependentRequired", "dependencies"),
    *("pattern", "format", "uniqueItems", "$ref", "$dynamicRef", "$recursiveRef"),
}
_TIMES = {"time", "date-time", "duration"}
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)  # as `referencing` raises them
_MAX_REFERENCED_CHARS = 2 << 20  # targets that hold one another are each copied
_NO_LIMIT = 2**31 - 1  # a count that generators write for "any"
_LARGEST_FLOAT32 = 3.4e38  # and a bound
_LARGEST_INTEGER = 2**63 - 1024  # llguidance takes no bound beyond this one
# zod-to-json-schema writes `undefined` as "not this".
_ZOD_ANY = {"$ref": "#/definitions/OpenAiAnyType"}


def normalize(root: Node, *, strict: bool) -> tuple[Schema, dict[str, Schema]]:
    """The schema and its definitions. A malformed keyword is refused if `strict`, or left out."""
    return _Normalizer(root, strict).run()


class _Normalizer:
    def __init__(self, root: Node, strict: bool) -> None:
        self._root = root
        self._strict = strict
        self._has_ids = True  # they are found only in a well-formed schema
        self._chars = 0
        self._draft = specification_with(str(root.get("$schema")), default=DRAFT202012)
        self._names: dict[tuple[int, str | None], str] = {}
        self._targets: list[tuple[str, Any, Any, str | None]] = []

    def run(self) -> tuple[Schema, dict[str, Schema]]:
        # A registry with nothing else in it, so no reference is ever fetched.
        registry: Registry[Any] = Registry()
        registry = registry.with_resource("", self._draft.create_resource(self._root))
        try:
            registry = registry.crawl()
        except _MALFORMED:
            self._has_ids = False
        resolver = registry.resolver(str(self._root.get("$id", "")) if self._has_ids else "")
        schema = self._schema(self._root, resolver, entered=True)
        definitions = {}
        for name, target, resolver, tag in self._targets:  # which grows meanwhile
            definitions[name] = self._schema(target, resolver, tag, entered=True)
        return schema, definitions

    def _schema(
        self, given: Any, resolver: Any, tag: str | None = None, *, entered: bool = False
    ) -> Schema:
        """`tag` is the property that tells the members of a union apart, and so must be there."""
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise UnenforceableError("a schema must be an object or a boolean")
        if self._has_ids and not entered and isinstance(given.get("$id"), str):
            resolver = resolver.in_subresource(DRAFT202012.create_resource(given))
        node: Node = {}
        for keyword, value in _respelled(given).items():
            if keyword not in _KEYWORDS or (value is None and keyword != "const"):
                continue
            try:
                node |= self._keyword(keyword, value, given, resolver, tag)
            except KeywordError:
                raise
            except ValueError as error:
                if self._strict:
                    raise KeywordError(keyword, error) from None
        if "allOf" in node:
            node["allOf"] = _joined(node["allOf"])
        if tag is not None and tag in node.get("properties", ()):
            node["required"] = list(dict.fromkeys([*node.get("required", ()), tag]))
        if given.get("nullable") is True:
            return any_of([node or True, {"type": ["null"]}])
        return node or True

    def _keyword(self, key: str, value: Any, given: Node, resolver: Any, tag: str | None) -> Node:
        if key == "not" and value == _ZOD_ANY:
            return {key: True}
        if key in _SCHEMAS:
            return {key: self._schema(value, resolver)}
        if key in _LISTS and isinstance(value, list):
            tag = None if key == "prefixItems" else _discriminator(given) or tag
            return {key: [self._schema(item, resolver, tag) for item in value]}
        if key in _MAPS and isinstance(value, dict):
            return {key: {name: self._member(item, resolver) for name, item in value.items()}}
        if key in ("dependencies", "dependentRequired") and isinstance(value, dict):
            return {
                key: {
                    name: self._schema({"required": v} if isinstance(v, list) else v, resolver)
                    for name, v in value.items()
                }
            }
        if key == "$ref" and isinstance(value, str):
            return {key: self._name_of(value, resolver, tag)}
        if key in ("$dynamicRef", "$recursiveRef"):
            raise UnenforceableError("use $ref")
        return _plain_keyword(key, value, given)

    def _member(self, given: Any, resolver: Any) -> Schema:
        """Without `strict`, one malformed property does not cost the others their schemas."""
        return self._schema(given, resolver) if self._strict or _is_schema(given) else True

    def _name_of(self, reference: str, resolver: Any, tag: str | None) -> str:
        target = None
        if self._has_ids or reference == "#" or reference.startswith("#/"):
            with suppress(Unresolvable, *_MALFORMED):
                target = resolver.lookup(reference)
        if target is None or not _is_schema(target.contents):
            raise UnenforceableError(f"{reference[:100]} is not in the schema")
        key = (id(target.contents), tag)
        if key not in self._names:
            if self._chars > _MAX_REFERENCED_CHARS:
                raise TooComplexError
            self._chars += len(json.dumps(target.contents))
            self._names[key] = name = str(len(self._names))
            self._targets.append((name, target.contents, target.resolver, tag))
        return self._names[key]


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _discriminator(given: Node) -> str | None:
    match given.get("discriminator"):
        case {"propertyName": str(name)}:
            return name
    return None


def _respelled(given: Node) -> Node:
    """With the older drafts' tuples, exclusive bounds and `required` flags in today's words."""
    node = dict(given)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool):
            node[exclusive] = node.pop(bound, None) if node[exclusive] else None
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(properties := node.get("properties"), dict):
        flagged = [
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if flagged and isinstance(required := node.get("required") or [], list):
            node["required"] = [*required, *flagged]
    return node


def _joined(members: list[Schema]) -> list[Schema]:
    """zod 4 writes an intersection as closed objects that nothing fits. It means all the keys."""
    closed = [m for m in members if isinstance(m, dict) and m.get("additionalProperties") is False]
    if len(closed) < len(members) or any("patternProperties" in member for member in closed):
        return members
    required = {key for member in closed for key in member.get("required", ())}
    if all(required <= member.get("properties", {}).keys() for member in closed):
        return members
    keys = {key: True for member in closed for key in member.get("properties", ())}
    opened: list[Schema] = [member | {"additionalProperties": True} for member in closed]
    return [*opened, {"properties": keys, "additionalProperties": False}]


def _bound(key: str, value: float) -> Node:
    outward = -1 if key.endswith("inimum") else 1
    if value * outward >= _LARGEST_FLOAT32:
        return {}
    if value * outward > _LARGEST_INTEGER:
        return {key: _LARGEST_INTEGER * outward}
    return {key: value}


def _plain_keyword(key: str, value: Any, given: Node) -> Node:
    """One that holds no schema. Empty if it restricts nothing."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if key == "const":
        if isinstance(given.get("enum"), list):
            return {"enum": [value] if value in given["enum"] else []}
        return {"enum": [value]}
    if key == "enum" and isinstance(value, list):
        return {} if "const" in given else {key: value}
    if key == "type":
        names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
        if TYPES.issuperset(names):
            return {key: list(dict.fromkeys(names))}
    elif key == "required" and isinstance(value, list):
        if all(isinstance(name, str) for name in value):
            return {key: list(dict.fromkeys(value))} if value else {}
    elif key == "format":
        known = isinstance(value, str) and value in FORMATS
        # zod gives these names to patterns that differ from them, such as a time with no zone.
        spelled_out = known and value in _TIMES and str(given.get("pattern")).endswith("$")
        return {key: value} if known and not spelled_out else {}
    elif key == "pattern" and isinstance(value, str):
        return {key: value}
    elif key == "uniqueItems" and isinstance(value, bool):
        return {key: True} if value else {}
    elif key in _COUNTS and is_number and value >= 0 and value == int(value):
        unbounded = value >= _NO_LIMIT if key.startswith("max") else value == 0
        return {} if unbounded and key != "minContains" else {key: int(value)}
    elif key in _NUMBERS and is_number and (key != "multipleOf" or value > 0):
        return {key: value} if key == "multipleOf" else _bound(key, value)
    raise UnenforceableError("its value is not valid in JSON Schema")
