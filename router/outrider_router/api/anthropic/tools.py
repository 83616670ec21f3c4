"""A request's tools, and which of them the model is offered."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from outrider_router.api.anthropic.blocks import (
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
)
from outrider_router.api.anthropic.messages import Message
from outrider_router.api.bodies import Body, field_error
from outrider_router.api.tools.names import ToolName, by_unique_name
from outrider_router.errors import ToolError


class Tool(Body):
    """A tool that the client defines and runs."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = []  # noqa: RUF012
    strict: bool = False
    defer_loading: bool = False
    eager_input_streaming: bool | None = None
    allowed_callers: list[str] = ["direct"]  # noqa: RUF012

    @model_validator(mode="after")
    def _check_callers(self) -> Self:
        if "direct" not in self.allowed_callers:
            raise field_error("allowed_callers", "must have direct; there is no code execution")
        return self

    def is_eager(self, by_default: bool) -> bool:
        """Whether its arguments are streamed before the call is known to be whole."""
        return by_default if self.eager_input_streaming is None else self.eager_input_streaming

    def for_template(self) -> dict[str, Any]:
        """In OpenAI's form, which has no field for examples."""
        examples = (json.dumps(one, ensure_ascii=False) for one in self.input_examples)
        description = self.description + "".join(f"\nExample input: {one}" for one in examples)
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function}


class ToolChoice(Body):
    """Whether the model may call a tool, or must."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise field_error("name", "is needed with the type tool, and only with that")
        return self

    @property
    def allows_parallel_calls(self) -> bool:
        return not self.disable_parallel_tool_use and self.type != "tool"

    def required_tools(self, offered: Sequence[Tool]) -> list[str] | None:
        """The model must call one of these."""
        if self.type == "any" and not offered:
            raise ToolError("tool_choice: a call is required, and there are no tools")
        if self.name is not None:
            return [self.name]
        return [tool.name for tool in offered] if self.type == "any" else None


def offered_tools(
    tools: Sequence[Tool], choice: ToolChoice, messages: Sequence[Message]
) -> list[Tool]:
    """A deferred tool is among them once a message has loaded it, or if it is the one chosen."""
    by_name = by_unique_name([(tool.name, tool) for tool in tools])
    is_offered = {tool.name: not tool.defer_loading for tool in tools} | dict(_changes(messages))
    if choice.name is not None:
        if choice.name not in by_name:
            raise ToolError(f"tool_choice: there is no tool {choice.name[:128]}")
        is_offered[choice.name] = True
    return [] if choice.type == "none" else [tool for tool in tools if is_offered[tool.name]]


def _changes(messages: Sequence[Message]) -> Iterator[tuple[str, bool]]:
    """Each tool that the messages load or withdraw, and whether it is then offered."""
    for message in messages:
        for block in message.content:
            if isinstance(block, ToolChangeBlock):
                yield block.tool.name, block.type == "tool_addition"
            elif isinstance(block, ToolResultBlock):
                references = (one for one in block.content if isinstance(one, ToolReferenceBlock))
                yield from ((reference.tool_name, True) for reference in references)
