"""The structured output fields on /v1: `response_format`, and vLLM's two spellings."""

from functools import cached_property
from typing import Any, ClassVar, Self

from llguidance.gbnf_to_lark import any_to_lark
from pydantic import Field, model_validator

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.grammar_fields import OutputFormat, parse_constraint
from outrider_router.api.openai.field_tables import REFUSED_IN_STRUCTURED_OUTPUTS
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.structured_output.grammar import Subgrammar

# The converter is Python, and its time grows with the product of the two.
_MAX_GBNF_CHARACTERS = 16 << 10
_MAX_GBNF_RULES = 256


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`."""

    json_: str | dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = Field(default=None, description="In Lark or GBNF.")
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = Field(default=None, max_length=256)

    unsupported: ClassVar = REFUSED_IN_STRUCTURED_OUTPUTS

    @model_validator(mode="before")
    @classmethod
    def _no_unknown_constraint(cls, fields: Any) -> Any:
        """To ignore a misspelled one would leave the output unconstrained."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in fields.items() if isinstance(fields, dict) else ():
            if value and key not in known and key not in cls.unsupported:
                raise field_error(
                    key, "is unknown; use json, json_object, regex, choice or grammar"
                )
        return fields


class ConstraintFields(Body):
    """At most one of these may constrain the output."""

    response_format: OutputFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = Field(default=None, max_length=256)

    @property
    def is_constrained(self) -> bool:
        return bool(self._constraints)

    def output_format(self) -> Subgrammar | None:
        """This may take long."""
        if not self._constraints:
            return None
        ((name, (kind, value)),) = self._constraints.items()
        whitespace = self.guided_whitespace_pattern
        if options := self.structured_outputs:
            whitespace = options.whitespace_pattern or whitespace
            whitespace = "" if options.disable_any_whitespace else whitespace
        if kind == "grammar":
            kind, value = "lark", _as_lark(name, value)
        return parse_constraint(name, kind, value, whitespace)

    @cached_property
    def _constraints(self) -> dict[str, tuple[str, Any]]:
        """The kind and the value of each that is given, by its field."""
        found: dict[str, tuple[str, Any]] = {
            "guided_json": ("json", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choice", self.guided_choice),
            "guided_grammar": ("grammar", self.guided_grammar),
        }
        if given := self.structured_outputs:
            any_object = {"type": "object"} if given.json_object else None
            found |= {
                "structured_outputs.json": ("json", given.json_),
                "structured_outputs.json_object": ("json", any_object),
                "structured_outputs.regex": ("regex", given.regex),
                "structured_outputs.choice": ("choice", given.choice),
                "structured_outputs.grammar": ("grammar", given.grammar),
            }
        found = {name: pair for name, pair in found.items() if pair[1] is not None}
        if (form := self.response_format) and form.type != "text":
            found["response_format"] = form.constraint
        return found

    @model_validator(mode="after")
    def _at_most_one(self) -> Self:
        if len(self._constraints) > 1:
            first, second, *_ = self._constraints
            raise field_error(second, f"cannot be combined with {first}")
        return self


def _as_lark(field: str, grammar: str) -> str:
    if "::=" not in grammar:
        return grammar
    if len(grammar) > _MAX_GBNF_CHARACTERS or grammar.count("::=") > _MAX_GBNF_RULES:
        raise InvalidRequestError(
            f"{field}: GBNF may have {_MAX_GBNF_RULES} rules and {_MAX_GBNF_CHARACTERS} "
            "characters; write a larger grammar in Lark"
        )
    try:
        return any_to_lark(grammar)
    except Exception as error:  # it raises the base class
        raise InvalidRequestError(f"{field}: is not valid GBNF: {error}") from None
