"""The rules that hold for all request bodies."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import msgspec
from pydantic import BaseModel, ConfigDict, Discriminator, ValidationError, model_validator

from outrider_router.errors import InvalidRequestError

_MAX_NESTING = 100
_MAX_VALUES = 200_000


def parse_json(content: bytes | str) -> Any:
    """Within limits, since templates and grammar compilers recurse. Raises `ValueError`."""
    try:  # unlike the standard parser, this one refuses NaN and lone surrogates
        parsed = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    level, count = [parsed], 0
    for _ in range(_MAX_NESTING):
        containers, level = level, []
        for item in containers:
            if isinstance(item, dict):
                level += item.values()
            elif isinstance(item, list) and set(map(type, item)) != {int}:  # token ids are cheap
                level += item
        if (count := count + len(level)) > _MAX_VALUES:
            raise ValueError(f"has over {_MAX_VALUES} values")
        if not level:
            return parsed
    raise ValueError(f"is nested over {_MAX_NESTING} levels deep")


def at_most(field: str, value: int | None, limit: int) -> None:
    """For the limits that flags set."""
    if value is not None and value > limit:
        raise InvalidRequestError(f"{field}: {value} is over this server's limit of {limit}")


def field_error(field: str, message: str) -> ValidationError:
    """For a validator of a whole body to raise, so that the error's `param` is the field."""
    cause = {"error": ValueError(message)}
    return ValidationError.from_exception_data(
        "body", [{"type": "value_error", "loc": (field,), "input": None, "ctx": cause}]
    )


def _as_int(value: Any) -> Any:
    """JSON has one kind of number, so 5.0 is an integer."""
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    )


class Unsupported(NamedTuple):
    """Why a field is refused, unless it has one of the `neutral` values, which ask for nothing."""

    reason: str
    neutral: tuple[object, ...] = ()


class Body(BaseModel):
    """The base of every request body. Null means unset, and unknown keys are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Keys of the dialect that would change the output, and that we lack.
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if isinstance(fields, cls):
            return fields
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        given = {key: _as_int(value) for key, value in fields.items() if value is not None}
        for key, value in given.items():
            if (refusal := cls.unsupported.get(key)) and value not in refusal.neutral:
                raise field_error(key, f"is not supported; {refusal.reason}")
        return given


def by_key(*keys: str) -> Discriminator:
    """Chooses among bodies by the first of `keys` that is given. Their tags are `<key>`."""

    def first_key(body: Any) -> str | None:
        fields = vars(body) if isinstance(body, Body) else body
        if not isinstance(fields, dict):
            return None
        return next((f"<{key}>" for key in keys if fields.get(key) is not None), None)

    message = f"must be an object with one of {', '.join(keys)}"
    return Discriminator(first_key, custom_error_type="dialect", custom_error_message=message)
