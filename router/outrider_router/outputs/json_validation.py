"""Checks finished JSON against a rewritten schema, for output that no grammar has constrained."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators

_MAX_SECONDS = 0.1  # of CPU time: a schema is the client's, and can take exponential time
_Errors = Iterator[ValidationError]


def find_mismatch(text: str, schema: Mapping[str, Any]) -> str:
    """What is wrong with `text`, without quoting it. Empty if it fits."""
    try:
        error = next(_validator(schema).iter_errors(json.loads(text)), None)
    except ValueError:
        return "it is not JSON"
    except (TimeoutError, RecursionError, ArithmeticError, regex.error):
        return "it is too complex to check"
    return "" if error is None else f"it breaks {error.validator or 'a false schema'}"


def _validator(schema: Mapping[str, Any]) -> Any:
    """jsonschema's, with a deadline, and with multiples in decimal as the grammars have them."""
    deadline = time.thread_time() + _MAX_SECONDS

    def seconds_left() -> float:
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def matches(source: str, text: str) -> bool:
        return regex.search(source, text, timeout=seconds_left()) is not None

    def pattern(validator: Any, source: str, value: Any, node: Any) -> _Errors:
        if isinstance(value, str) and not matches(source, value):
            yield ValidationError("")

    def multiple_of(validator: Any, factor: float, value: Any, node: Any) -> _Errors:
        if validator.is_type(value, "number") and Decimal(str(value)) % Decimal(str(factor)):
            yield ValidationError("")

    def pattern_properties(validator: Any, schemas: Any, value: Any, node: Any) -> _Errors:
        for key in value if isinstance(value, dict) else ():
            for source, inner in schemas.items():
                if matches(source, key):
                    yield from validator.descend(value[key], inner)

    def additional_properties(validator: Any, inner: Any, value: Any, node: Any) -> _Errors:
        for key in value if isinstance(value, dict) else ():
            if key not in node.get("properties", ()) and not any(
                matches(source, key) for source in node.get("patternProperties", ())
            ):
                yield from validator.descend(value[key], inner) if inner else [ValidationError("")]

    def timed(keyword: Callable[..., _Errors]) -> Callable[..., _Errors]:
        def check(*arguments: Any) -> _Errors:
            seconds_left()
            return keyword(*arguments)

        return check

    keywords = Draft202012Validator.VALIDATORS | {
        "pattern": pattern,
        "multipleOf": multiple_of,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }
    kind = validators.extend(Draft202012Validator, {k: timed(f) for k, f in keywords.items()})
    return kind(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
