"""A custom tool's format. Its input is free text, so the model sees a function of one string."""

from typing import Any, Literal, Self

from pydantic import model_validator

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.grammar_fields import parse_constraint
from outrider_router.inputs.structured_output.grammar import Subgrammar


class CustomFormat(Body):
    """What a custom tool's input must look like."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("syntax", "definition"):
            if self.type == "grammar" and not getattr(self, name):
                raise field_error(name, "is required for a grammar")
        return self

    def grammar(self, field: str) -> Subgrammar | None:
        """This may take long. An error names `field`."""
        if self.type == "text" or self.syntax is None:
            return None
        return parse_constraint(field, self.syntax, self.definition)


def as_function(name: str, description: str, form: CustomFormat) -> dict[str, Any]:
    """The function that stands for a custom tool. It shows the model the grammar."""
    meaning = "The tool's input, as plain text."
    if form.type == "grammar":
        meaning += f" It must match this {form.syntax} grammar:\n{form.definition}"
    properties = {"input": {"type": "string", "description": meaning}}
    parameters = {"type": "object", "properties": properties, "required": ["input"]}
    return {"name": name, "description": description, "parameters": parameters}
