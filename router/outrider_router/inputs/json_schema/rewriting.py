"""Rewrites a JSON Schema with only the keywords that llguidance enforces."""

from collections.abc import Callable
from functools import partial
from itertools import combinations, permutations
from math import comb, perm, prod

from outrider_router.inputs.json_schema import patterns
from outrider_router.inputs.json_schema.keywords import (
    TYPES,
    Budget,
    KeywordError,
    Node,
    Schema,
    TooComplexError,
    UnenforceableError,
    all_of,
    any_of,
)
from outrider_router.inputs.json_schema.logic import (
    SchemaLogic,
    are_distinct,
    required_keys,
    without_key,
)
from outrider_router.inputs.json_schema.normalizing import normalize
from outrider_router.inputs.json_schema.property_names import restrict_names

_APPLICATORS = ("$ref", "allOf", "anyOf")
_CONDITIONS = {"oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas"}
_AS_THEY_ARE = {"required", "format", "multipleOf", "minimum", "maximum"} | {
    *("exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
}
_APPLIES_TO = {
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "patternProperties", "unevaluatedProperties"), "object"),
    "pattern": "string",
}
_MAX_ALTERNATIVES = 128  # the time to compile grows faster than their number


def rewrite_schema(schema: Node, *, strict: bool, budget: Budget | None = None) -> Node:
    """With `strict`, all that fits the result fits `schema`, or `UnenforceableError` says why not.

    Without it, a keyword that cannot be enforced is left out.
    """
    root, definitions = normalize(schema, strict=strict)
    rewriter = _Rewriter(definitions, strict, budget or Budget())
    result = rewriter.rewrite(root)
    if not isinstance(result, dict):
        result = {"allOf": [result]}
    rewritten = {name: rewriter.rewrite(inner) for name, inner in definitions.items()}
    return result | {"$defs": rewritten} if rewritten else result


class _Rewriter:
    def __init__(self, definitions: dict[str, Schema], strict: bool, budget: Budget) -> None:
        self._definitions = definitions
        self._strict = strict
        self._budget = budget
        self._logic = SchemaLogic(definitions, budget)
        self._patterns = patterns.PatternRewriter(budget)

    def rewrite(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            return schema
        target = self._definitions[schema["$ref"]] if "$ref" in schema else True
        if target is False or target == {"not": True}:
            return False  # llguidance refuses a reference to what nothing fits
        node = dict(schema)
        if isinstance(target, dict) and node.get("type") == target.get("type"):
            node.pop("type", None)  # a recursive reference can have no siblings
        extras = self._extras(node)
        return all_of([self._supported(node), *extras])

    def _supported(self, node: Node) -> Schema:
        """llguidance orders properties as it meets them, so applicators keep their side of them."""
        result: Node = {}
        for key in node:
            if key == "$ref":
                result[key] = f"#/$defs/{node[key]}"
            elif key in _APPLICATORS:
                result[key] = [self.rewrite(member) for member in node[key]]
            elif key == "properties":
                result |= self._own_keywords(node)
        if "properties" not in node:
            result = self._own_keywords(node) | result
        return result or True

    def _own_keywords(self, node: Node) -> Node:
        own = {key: value for key, value in node.items() if key in _AS_THEY_ARE}
        if "type" in node:
            own["type"] = node["type"][0] if len(node["type"]) == 1 else node["type"]
        for key in ("items", "additionalProperties"):
            if key in node:
                own[key] = self.rewrite(node[key])
        for key in ("properties", "patternProperties"):
            if key in node:
                own[key] = {name: self.rewrite(inner) for name, inner in node[key].items()}
        if "prefixItems" in node:
            own["prefixItems"] = [self.rewrite(inner) for inner in node["prefixItems"]]
        return own | {"enum": node["enum"]} if "enum" in node else own

    def _extras(self, node: Node) -> list[Schema]:
        """Rewritten schemas in place of the keywords that llguidance lacks. Changes `node`."""
        rules: dict[str, Callable[[Node], Schema]] = {
            "unevaluatedProperties": self._unevaluated_properties,
            "unevaluatedItems": self._unevaluated_items,
            "propertyNames": self._property_names,
            "patternProperties": self._pattern_properties,
            "pattern": self._pattern,
            "maxProperties": partial(self._property_count, "maxProperties"),
            "minProperties": partial(self._property_count, "minProperties"),
            "uniqueItems": self._unique_items,
            "contains": self._contains,
            "oneOf": self._one_of,
            "not": lambda node: self.rewrite(self._logic.negation(node["not"])),
            "if": self._conditional,
        }
        types = node.get("type", TYPES)
        work: list[tuple[str, Callable[[], Schema]]] = []
        for key, rule in rules.items():
            if key in _APPLIES_TO and _APPLIES_TO[key] not in types:
                node.pop(key, None)
            elif key in node:
                work.append((key, partial(rule, node)))
        for key in ("dependencies", "dependentRequired", "dependentSchemas"):
            work += [(key, partial(self._dependent, *each)) for each in node.get(key, {}).items()]
        if members := node.get("allOf"):  # their conditions multiply with this node's
            node["allOf"] = []
            for member in members:
                if (
                    isinstance(member, dict)
                    and "properties" not in member
                    and _is_condition(member)
                ):
                    work.append((min(member.keys() & _CONDITIONS), partial(self.rewrite, member)))
                else:
                    node["allOf"].append(member)
            if not node["allOf"]:
                del node["allOf"]
        return self._attempt(work)

    def _attempt(self, work: list[tuple[str, Callable[[], Schema]]]) -> list[Schema]:
        extras, alternatives = [], 1
        for keyword, rule in work:
            try:
                count = _alternatives(extra := rule())
                if min(alternatives, count) > 1 and alternatives * count > _MAX_ALTERNATIVES:
                    raise TooComplexError
            except KeywordError:
                raise
            except (UnenforceableError, RecursionError) as error:
                if self._strict:
                    raise KeywordError(keyword, error) from None
            else:
                extras.append(extra)
                alternatives *= count
        return extras

    def _pattern(self, node: Node) -> Schema:
        each = self._patterns.conjunction(node["pattern"])
        typed = {"type": "string"} if node.get("type") == ["string"] else {}
        return all_of([typed | {"pattern": pattern} for pattern in each])

    def _pattern_properties(self, node: Node) -> Schema:
        # If this fails, the keys that the patterns allow must not be left to additionalProperties.
        given, others = node.pop("patternProperties"), node.pop("additionalProperties", True)
        rewritten: Node = {}
        for pattern, inner in given.items():
            single = self._patterns.single(pattern)
            rewritten[single] = all_of([rewritten.get(single, True), inner])
        node |= {"patternProperties": rewritten, "additionalProperties": others}
        return True

    def _property_names(self, node: Node) -> Schema:
        try:
            return self.rewrite(restrict_names(node, self._logic, self._budget))
        except KeywordError as error:  # it names a keyword that the client has not written
            raise error.cause from None

    def _property_count(self, key: str, node: Node) -> Schema:
        """llguidance counts optional properties only in a closed object, and only up to one."""
        count, required = node.pop(key), node.get("required", [])
        optional = [name for name in node.get("properties", ()) if name not in required]
        closed = node.get("additionalProperties") is False and not node.get("patternProperties")
        beyond = count - len(required)
        if beyond <= 0 if key == "minProperties" else closed and beyond >= len(optional):
            return True
        if not optional or (closed and beyond == 1):
            node[key] = count
            return True
        if not (closed or self._strict):
            raise UnenforceableError("it would count only the listed properties")
        # Which of them are there for sure, or which may be there at all.
        size = max(0, min(beyond, len(optional)))
        if beyond != size and key == "minProperties":
            raise UnenforceableError("it needs properties that are not listed")
        if beyond < 0:
            return {"type": sorted(TYPES - {"object"})}
        if len(optional) > _MAX_ALTERNATIVES or comb(len(optional), size) > _MAX_ALTERNATIVES:
            raise TooComplexError
        self._budget.spend_on_copies([required, optional], comb(len(optional), size))
        return any_of(
            [
                {"required": list(some)}
                if key == "minProperties"
                else _only_keys([*required, *some], False)
                for some in combinations(optional, size)
            ]
        )

    def _unevaluated_properties(self, node: Node) -> Schema:
        if node["unevaluatedProperties"] is True:
            return True
        nodes = self._logic.conjuncts(node)
        if any("additionalProperties" in each for each in nodes):
            return True
        if len(nodes) == 1 and not node.keys() & {"anyOf", *_CONDITIONS}:
            node["additionalProperties"] = node["unevaluatedProperties"]
            return True
        if any(each.keys() & {"anyOf", "patternProperties", *_CONDITIONS} for each in nodes):
            raise UnenforceableError("which properties are evaluated depends on the value")
        names = [name for each in nodes for name in each.get("properties", ())]
        return _only_keys(names, self.rewrite(node["unevaluatedProperties"]))

    def _unevaluated_items(self, node: Node) -> Schema:
        if node["unevaluatedItems"] is not True and "items" not in node:
            if node.keys() & {"contains", *_APPLICATORS, *_CONDITIONS}:
                raise UnenforceableError("which items are evaluated depends on other schemas")
            node["items"] = node["unevaluatedItems"]
        return True

    def _unique_items(self, node: Node) -> Schema:
        """A set of few values is a list of all its arrays: in any order, or else in the values'."""
        if node.get("maxItems", 2) <= 1:
            return True
        values = (
            None if "prefixItems" in node else self._logic.finite_values(node.get("items", True))
        )
        if values is None:
            raise UnenforceableError("its items are not a few listed values")
        sizes = range(
            node.get("minItems", 0), min(node.get("maxItems", len(values)), len(values)) + 1
        )
        ways = [(perm, permutations), (comb, combinations)][: 1 + self._strict]
        for count, arrays in ways if len(values) <= _MAX_ALTERNATIVES else ():
            if sum(count(len(values), size) for size in sizes) <= _MAX_ALTERNATIVES:
                self._budget.spend_on_copies(values, sum(count(len(values), n) for n in sizes))
                listed = {"enum": [list(array) for size in sizes for array in arrays(values, size)]}
                others = sorted(set(node.get("type", TYPES)) - {"array"})
                return any_of([listed, {"type": others} if others else False])
        raise UnenforceableError("its items are not a few listed values")

    def _contains(self, node: Node) -> Schema:
        least = node.get("minContains", 1)
        if "maxContains" in node or (least and node["contains"] not in (True, node.get("items"))):
            raise UnenforceableError("a grammar cannot count the items that fit")
        return {"minItems": least}

    def _one_of(self, node: Node) -> Schema:
        members = node["oneOf"]
        rewritten = [self.rewrite(member) for member in members]
        try:
            exclusions = self._exclusions(node)
            return any_of(
                [all_of([one, *more]) for one, more in zip(rewritten, exclusions, strict=True)]
            )
        except UnenforceableError as error:
            if not self._strict:
                return any_of(rewritten)
            if isinstance(error, TooComplexError):  # llguidance may yet show them to be disjoint
                return {"oneOf": rewritten}
            raise UnenforceableError("a value can fit two of its members; use anyOf") from None

    def _exclusions(self, node: Node) -> list[list[Schema]]:
        """For each member of a `oneOf`, what keeps its values from fitting another."""
        members = node["oneOf"]
        exclusions: list[list[Schema]] = [[] for _ in members]
        if all(
            isinstance(member, dict) and "enum" in member for member in members
        ) and are_distinct([value for member in members for value in member["enum"]]):
            return exclusions
        shared: Node = {key: node[key] for key in ("type", "required", "properties") if key in node}
        sides = [self._logic.conjuncts(member) for member in members]
        for pair in combinations(range(len(members)), 2):
            if self._logic.disjoint([shared, *sides[pair[0]]], sides[pair[1]]):
                continue
            for own, other in (pair, pair[::-1]):
                nodes = [shared, *sides[own]]
                known = {
                    *required_keys(nodes),
                    *(k for n in nodes for k in n.get("properties", ())),
                }
                foreign = [key for key in required_keys(sides[other]) if key not in known]
                self._budget.spend(len(known))
                if foreign and any(each.get("type") == ["object"] for each in nodes):
                    exclusions[own].append(self.rewrite(without_key(foreign[0])))
                else:
                    excluded = members[other]
                    if _is_integer(excluded) and any(map(_is_integer, nodes)):
                        excluded = excluded | {"type": ["number"]}  # which has an opposite
                    exclusions[own].append(self.rewrite(self._logic.negation(excluded)))
        if any(prod(map(_alternatives, each)) > _MAX_ALTERNATIVES for each in exclusions):
            raise TooComplexError
        return exclusions

    def _conditional(self, node: Node) -> Schema:
        then, otherwise = node.get("then", True), node.get("else", True)
        if then is True and otherwise is True:
            return True
        unmet = all_of([self._logic.negation(node["if"]), otherwise])
        return self.rewrite(any_of([all_of([node["if"], then]), unmet]))

    def _dependent(self, name: str, schema: Schema) -> Schema:
        present = all_of([{"type": ["object"], "required": [name]}, schema])
        return self.rewrite(any_of([{"properties": {name: False}}, present]))


def _is_condition(node: Node) -> bool:
    return bool(node.keys() & _CONDITIONS)


def _is_integer(schema: Schema) -> bool:
    return isinstance(schema, dict) and schema.get("type") == ["integer"]


def _only_keys(names: list[str], others: Schema) -> Node:
    return {"properties": dict.fromkeys(names, True), "additionalProperties": others}


def _alternatives(schema: Schema) -> int:
    """How many schemas llguidance makes of the unions at the top of this one."""
    if isinstance(schema, bool):
        return 1
    either = sum(map(_alternatives, schema.get("anyOf", [True])))
    return either * prod(map(_alternatives, schema.get("allOf", ())))
