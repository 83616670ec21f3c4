"""The fields of a chat request that offer tools, in OpenAI's present form and its older one."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, Field, PlainValidator, model_validator

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.openai import field_tables
from outrider_router.errors import ToolError


class ToolChoice(NamedTuple):
    """Any form of `tool_choice` or `function_call`."""

    mode: str  # auto, none or required
    names: list[str] | None = None  # the tools that it is limited to
    single: bool = False


def _tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return ToolChoice("required", [name], single=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return ToolChoice(mode, [_function_name(tool) for tool in tools])
        case {"custom": _}:
            raise ValueError("custom is not supported; only tools of type function are")
    raise ValueError("must be auto, none or required, name a function, or give allowed_tools")


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError("each of allowed_tools must name a function")


_Choice = Annotated[Any, PlainValidator(_tool_choice, json_schema_input_type=str | dict[str, Any])]


class Function(Body):
    """A function that the model may call."""

    name: str = Field(pattern="^[A-Za-z0-9_.:/-]{1,128}$")
    # Never absent, because some templates print them unconditionally.
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "arguments"),
    )
    strict: bool = Field(default=False, exclude=True)

    unsupported: ClassVar = field_tables.REFUSED_IN_FUNCTIONS


class Tool(Body):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function

    unsupported: ClassVar = field_tables.REFUSED_IN_TOOLS


class ToolFields(Body):
    """With `functions` in place of `tools`, the response has one `function_call`."""

    tools: list[Tool] = Field(default=[], max_length=512)
    tool_choice: _Choice = None
    functions: list[Function] = Field(default=[], max_length=512)
    function_call: _Choice = None
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.functions and self.tools:
            raise field_error("functions", "cannot be combined with tools")
        if self.function_call and self.tool_choice and self.function_call != self.tool_choice:
            raise field_error("function_call", "contradicts tool_choice")
        return self

    @property
    def _choice(self) -> ToolChoice:
        return self.tool_choice or self.function_call or ToolChoice("auto")

    @property
    def requires_call(self) -> bool:
        return self._choice.mode == "required"

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not (self._choice.single or self.functions)

    def offered_tools(self) -> list[Tool]:
        """Those that the model is shown."""
        mode, allowed, _ = self._choice
        tools = self.tools or [Tool(function=function) for function in self.functions]
        listing = "functions" if self.functions else "tools"
        choosing = "function_call" if self.function_call else "tool_choice"
        by_name = {tool.function.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise ToolError(f"{listing}: two functions have the same name")
        names = list(by_name) if allowed is None else list(dict.fromkeys(allowed))
        if unknown := [name for name in names if name not in by_name]:
            raise ToolError(f"{choosing}: {listing} has no function {unknown[0]}")
        if mode == "required" and not names:
            raise ToolError(f"{choosing}: a call is required, and there are no tools")
        return [] if mode == "none" else [by_name[name] for name in names]
