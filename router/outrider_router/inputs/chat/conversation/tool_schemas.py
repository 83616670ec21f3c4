"""Rewrites the tool schemas that a chat template fails on, with nothing lost."""

import json
from typing import Any

_TYPES = ("string", "number", "integer", "boolean", "object", "array")


def simplified(tool: dict[str, Any]) -> dict[str, Any]:
    """Each parameter has one type and a description, which has the rest of its schema as JSON."""
    function = tool["function"]
    rest = dict(function.get("parameters") or {})
    rest.pop("type", None)
    properties = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    names = rest.pop("required") if isinstance(rest.get("required"), list) else []
    parameters = {
        "type": "object",
        "properties": {name: _parameter(schema) for name, schema in properties.items()},
        "required": list(map(str, names)),
    }
    description = _described(function.get("description") or "", rest)
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _parameter(schema: Any) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {"type": "any", "description": f"JSON Schema: {json.dumps(schema)}"}
    rest = dict(schema)
    kind = rest.pop("type") if rest.get("type") in _TYPES else "any"
    text = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    return {"type": kind, "description": _described(text, rest)}


def _described(text: str, schema: dict[str, Any]) -> str:
    return (
        f"{text} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip() if schema else text
    )
