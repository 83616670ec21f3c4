"""The grammar of a function's arguments."""

from typing import Any

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.json_schema.keywords import Budget, UnenforceableError
from outrider_router.inputs.structured_output.grammar import Subgrammar, from_json_schema

ANY_ARGUMENTS = from_json_schema({"type": "object"})
_MAY_BRING_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "if", "propertyNames"} | {
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
}


def arguments_grammar(function: dict[str, Any], budget: Budget, *, strict: bool) -> Subgrammar:
    """Without `strict`, a keyword that cannot be enforced is left to the prompt."""
    try:
        return from_json_schema(_schema(function), strict=strict, budget=budget)
    except UnenforceableError as error:
        raise InvalidRequestError(
            f"tools: {function['name']}: {error}. Without strict, it would be a hint to the model"
        ) from None


def outline_grammar(function: dict[str, Any]) -> Subgrammar:
    """Only the arguments' names and types, for a schema that does not compile."""
    schema = _schema(function)
    if not isinstance(properties := schema.get("properties"), dict):
        return ANY_ARGUMENTS
    outline = {
        "properties": {
            name: {"type": inner["type"]} if isinstance(inner, dict) and "type" in inner else {}
            for name, inner in properties.items()
        },
        "required": schema.get("required", []),
        "additionalProperties": not _lists_its_keys(schema)
        or schema["additionalProperties"] is not False,
    }
    return from_json_schema(outline, strict=False)


def _schema(function: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object"} | (function.get("parameters") or {"properties": {}})
    # JSON Schema allows other keys unless told not to, but a function that lists its own has
    # no use for them.
    if _lists_its_keys(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and not schema.keys() & _MAY_BRING_KEYS
    )
