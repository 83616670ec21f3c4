"""What the steps of a schema's rewriting share."""

import json
from typing import Any

Node = dict[str, Any]
Schema = Node | bool

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
# Any other format is an annotation.
FORMATS = frozenset({"date", "date-time", "duration", "time"}) | {
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uri",
    "uuid",
}
_MAX_STEPS = 150_000


class UnenforceableError(ValueError):
    """No grammar that we can write enforces a keyword. The message says why."""


class TooComplexError(UnenforceableError):
    """A rewriting would take too long, or its result would be too large."""

    def __init__(self) -> None:
        super().__init__("it is too complex")


class KeywordError(UnenforceableError):
    """The refusal that a client reads."""

    def __init__(self, keyword: str, cause: Exception) -> None:
        super().__init__(f"the schema's {keyword} cannot be enforced: {cause}")
        self.cause = cause


class Budget:
    """Bounds the work that can grow faster than a request's schemas do."""

    def __init__(self) -> None:
        self._steps_left = _MAX_STEPS

    def spend(self, steps: int = 1) -> None:
        if steps > self._steps_left:
            raise TooComplexError
        self._steps_left -= steps

    def spend_on_copies(self, value: Any, count: int = 1) -> None:
        self.spend(count * len(json.dumps(value)) // 16)


def all_of(schemas: list[Schema]) -> Schema:
    kept = [schema for schema in schemas if schema is not True]
    if any(schema is False for schema in kept):
        return False
    return {"allOf": kept} if len(kept) > 1 else kept[0] if kept else True


def any_of(schemas: list[Schema]) -> Schema:
    kept = [schema for schema in schemas if schema is not False]
    if any(schema is True for schema in kept):
        return True
    return {"anyOf": kept} if len(kept) > 1 else kept[0] if kept else False
