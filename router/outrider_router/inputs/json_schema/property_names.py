"""Says `propertyNames` with `properties` or `patternProperties`."""

import json

from outrider_router.inputs.json_schema.keywords import Budget, Node, Schema, UnenforceableError
from outrider_router.inputs.json_schema.logic import SchemaLogic
from outrider_router.inputs.json_schema.patterns import combined, one_of_strings

_MAX_LISTED = 64  # many optional properties make a grammar too ambiguous to follow
_DATE = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31|02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": "^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "ipv4": rf"^{_BYTE}(?:\.{_BYTE}){{3}}$",
}
_NUMBERS = {"number": r"^-?\d+(?:\.\d+)?$", "integer": r"^-?\d+$"}  # as zod reads such keys
_UNDERSTOOD = {"$ref", "allOf", "type", "enum", "pattern", "format", "minLength", "maxLength"}


def restrict_names(node: Node, logic: SchemaLogic, budget: Budget) -> Schema:
    """A normalized schema that `node`'s objects must also fit. It may change `node` instead."""
    patterns = _patterns(node["propertyNames"], logic, budget)
    if not patterns:
        return True
    if given := node.get("patternProperties"):  # llguidance needs all patterns to be disjoint
        if node.get("properties"):
            raise UnenforceableError("it is beside both properties and patternProperties")
        budget.spend_on_copies(patterns, len(given))
        node["patternProperties"] = {combined([p, *patterns], []): s for p, s in given.items()}
        if (others := node.get("additionalProperties", True)) is not False:
            node["patternProperties"][combined(patterns, list(given))] = others
        node["additionalProperties"] = False
        return True
    names = _listed(node["propertyNames"], logic)
    counted = "maxProperties" in node or node.get("minProperties", 0) > 1
    if names is not None and len(patterns) == 1 and len(names) <= _MAX_LISTED and not counted:
        return {"properties": dict.fromkeys(names, True), "additionalProperties": False}
    return {"patternProperties": {combined(patterns, []): True}, "additionalProperties": False}


def _listed(names: Schema, logic: SchemaLogic) -> list[str] | None:
    values = logic.finite_values(names)
    # pydantic gives an IntEnum's keys as numbers, and reads them from strings.
    return None if values is None else [v if isinstance(v, str) else json.dumps(v) for v in values]


def _patterns(names: Schema, logic: SchemaLogic, budget: Budget, depth: int = 0) -> list[str]:
    """A name must match all of them."""
    patterns = []
    for node in logic.conjuncts(names):
        budget.spend_on_copies(node)
        if node.keys() - _UNDERSTOOD - {"anyOf", "not"} or depth > 4:
            raise UnenforceableError("it is more than a list, a pattern or a length")
        if "enum" in node:
            patterns.append(one_of_strings(_listed({"enum": node["enum"]}, logic) or []))
        elif "string" not in node.get("type", ["string"]):
            numbers = [pattern for kind, pattern in _NUMBERS.items() if kind in node["type"]]
            patterns.append(numbers[0] if numbers else one_of_strings([]))
        if "pattern" in node:  # which spells out any format beside it
            patterns.append(node["pattern"])
        elif "format" in node:
            if node["format"] not in _FORMAT_PATTERNS:
                raise UnenforceableError(f"names cannot be held to the format {node['format']}")
            patterns.append(_FORMAT_PATTERNS[node["format"]])
        if node.keys() & {"minLength", "maxLength"}:
            patterns.append(rf"^[\s\S]{{{node.get('minLength', 0)},{node.get('maxLength', '')}}}$")
        if "anyOf" in node:
            members = (
                combined(_patterns(each, logic, budget, depth + 1), []) for each in node["anyOf"]
            )
            patterns.append("|".join(members))
        if "not" in node:
            patterns.append(
                combined([], [combined(_patterns(node["not"], logic, budget, depth + 1), [])])
            )
    return patterns
