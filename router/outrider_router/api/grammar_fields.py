"""Structured output as TGI's `grammar` and OpenAI's `response_format`, which share their forms."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from outrider_router.api.bodies import Body, parse_json
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.structured_output.grammar import (
    Subgrammar,
    from_choices,
    from_json_schema,
    from_lark,
    from_regex,
)

# The schema is always enforced, and is never put in the prompt.
NO_EFFECT_IN_JSON_SCHEMA = frozenset(("description", "name", "strict"))
_WRAPPER_KEYS = NO_EFFECT_IN_JSON_SCHEMA | {"schema"}
_OBJECT: TypeAdapter[dict[str, Any]] = TypeAdapter(dict[str, Any])
_CHOICES: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[str], Field(min_length=1, max_length=10_000)]
)


class OutputFormat(Body):
    """A constraint on the output: a JSON Schema, a regex, a choice or a Lark grammar."""

    type: Literal["text", "json", "json_object", "json_schema", "regex", "choice", "lark"]
    value: Any = None
    json_schema: Any = Field(default=None, description="OpenAI's name for `value`.")
    schema_: Any = Field(default=None, alias="schema", description="llama.cpp's name for it.")

    @property
    def constraint(self) -> tuple[str, Any]:
        """The kind, and the value under any of its names. `schema` needs no wrapper."""
        names = (self.value, self.json_schema, self.schema_)
        value = next((value for value in names if value is not None), None)
        is_bare = self.type == "json_schema" and value is not None and value is self.schema_
        return "json" if is_bare else self.type, value


def parse_constraint(
    field: str, kind: str, value: Any, whitespace_pattern: str | None = None
) -> Subgrammar | None:
    """This may take long. An error names `field`. The pattern is for JSON alone."""
    try:
        return _parse_constraint(kind, value, whitespace_pattern)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(f"{field}: the value for {kind}: {cause}") from None
    except ValueError as error:
        raise InvalidRequestError(f"{field}: {error}") from None


def _parse_constraint(kind: str, value: Any, whitespace_pattern: str | None) -> Subgrammar | None:
    if kind == "text":
        return None
    if kind == "choice":
        return from_choices(_CHOICES.validate_python(value, strict=True))
    if kind in ("regex", "lark"):
        if not isinstance(value, str):
            raise ValueError(f"the value for {kind} must be a string")
        return from_regex(value) if kind == "regex" else from_lark(value)
    # No draft has the keyword `schema`, so read as a schema the wrapper would allow anything.
    is_wrapped = isinstance(value, dict) and "schema" in value and value.keys() <= _WRAPPER_KEYS
    if kind == "json_schema" or is_wrapped:
        value = _unwrapped(value)
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise ValueError(f"the schema {error}") from None
    schema = {"type": "object"} if value is None else _OBJECT.validate_python(value)
    return from_json_schema(schema, whitespace_pattern=whitespace_pattern)


def _unwrapped(wrapper: Any) -> Any:
    """The schema in OpenAI's `json_schema`. It may be left out, but not be under another key."""
    match wrapper:
        case {"schema": schema} if schema is not None:
            return schema
        case {"name": _} if wrapper.keys() <= _WRAPPER_KEYS:
            return None
    raise ValueError('json_schema must be like {"name": ..., "schema": ...}')
