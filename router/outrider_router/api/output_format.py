"""TGI's `grammar` and OpenAI's `response_format`. Each accepts the other's forms."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationError, model_validator

from outrider_router.api.bodies import Body, parse_json
from outrider_router.grammars.writing import Part, choice_part, json_part, lark_part, regex_part

_OBJECT: TypeAdapter[dict[str, Any]] = TypeAdapter(dict[str, Any])
_CHOICES: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[str], Field(min_length=1, max_length=10_000)]
)


class OutputFormat(Body):
    type: Literal["text", "json", "json_object", "json_schema", "regex", "choice", "lark"]
    value: Any = None
    json_schema: Any = Field(default=None, description="OpenAI's name for `value`.")
    _part: Part | None = PrivateAttr(default=None)

    @property
    def part(self) -> Part | None:
        return self._part

    @model_validator(mode="after")
    def _write_part(self) -> Self:
        value = self.json_schema if self.value is None else self.value
        try:
            self._part = _part_of(self.type, value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"the value for {self.type}: {cause}") from None
        return self


def _part_of(kind: str, value: Any) -> Part | None:
    if kind == "text":
        return None
    if kind == "choice":
        return choice_part(_CHOICES.validate_python(value, strict=True))
    if kind in ("regex", "lark"):
        if not isinstance(value, str):
            raise ValueError(f"the value for {kind} must be a string")
        return regex_part(value) if kind == "regex" else lark_part(value)
    if kind == "json_schema":
        if not isinstance(value, dict) or not value.keys() & {"name", "schema"}:
            raise ValueError('json_schema must be like {"name": ..., "schema": ...}')
        value = value.get("schema")
    if isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise ValueError(f"the schema {error}") from None
    return json_part({"type": "object"} if value is None else _OBJECT.validate_python(value))
