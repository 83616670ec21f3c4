"""The fields of a chat request that offer tools, in OpenAI's present form and its older one."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AliasChoices, Field, PlainValidator, model_validator

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.openai import field_tables
from outrider_router.api.tools.custom_format import CustomFormat, as_function
from outrider_router.api.tools.names import MAX_TOOLS, ToolName
from outrider_router.errors import ToolError
from outrider_router.inputs.structured_output.grammar import Subgrammar


class ToolChoice(NamedTuple):
    """Any form of `tool_choice` or `function_call`."""

    mode: str  # auto, none or required
    names: list[str] | None = None  # the tools that it is limited to
    single: bool = False


def _tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value)
        case (
            str(name)
            | {"function": {"name": str(name)}}
            | {"custom": {"name": str(name)}}
            | {"name": str(name)}
        ):
            return ToolChoice("required", [name], single=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return ToolChoice(mode, [_function_name(tool) for tool in tools])
    raise ValueError("must be auto, none or required, name a function, or give allowed_tools")


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    raise ValueError("each of allowed_tools must name a function")


_Choice = Annotated[Any, PlainValidator(_tool_choice, json_schema_input_type=str | dict[str, Any])]


class Function(Body):
    """A function that the model may call."""

    name: ToolName
    # Never absent, because some templates print them unconditionally.
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "arguments"),
    )
    strict: bool = Field(default=False, exclude=True)

    unsupported: ClassVar = field_tables.REFUSED_IN_FUNCTIONS


class Grammar(Body):
    """What a custom tool's input must match."""

    syntax: Literal["lark", "regex"]
    definition: str = Field(min_length=1)


class InputFormat(Body):
    """Any text, or a grammar."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None:
            raise field_error("grammar", "Field required")
        return self

    def flattened(self) -> CustomFormat:
        if self.grammar is None:
            return CustomFormat()
        return CustomFormat(type="grammar", **self.grammar.model_dump())


class CustomTool(Body):
    """A tool whose input is free text."""

    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def grammar(self) -> Subgrammar | None:
        """This may take long."""
        return self.format.flattened().grammar("tools.custom.format.grammar")


class Tool(Body):
    """An entry of `tools`."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    unsupported: ClassVar = field_tables.REFUSED_IN_TOOLS

    @model_validator(mode="after")
    def _is_of_its_type(self) -> Self:
        if getattr(self, self.type) is None:
            raise field_error(self.type, "Field required")
        if self.function and self.custom:
            raise field_error("custom", "cannot be combined with function")
        return self

    @property
    def name(self) -> str:
        return str(getattr(self, self.type).name)

    def for_template(self) -> dict[str, Any]:
        if (custom := self.custom) is None:
            return self.model_dump(include={"type", "function"})
        function = as_function(custom.name, custom.description, custom.format.flattened())
        return {"type": "function", "function": function}


class ToolFields(Body):
    """With `functions` in place of `tools`, the response has one `function_call`."""

    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: _Choice = None
    functions: list[Function] = Field(default=[], max_length=MAX_TOOLS)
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
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(tools):
            raise ToolError(f"{listing}: two functions have the same name")
        names = list(by_name) if allowed is None else list(dict.fromkeys(allowed))
        if unknown := [name for name in names if name not in by_name]:
            raise ToolError(f"{choosing}: {listing} has no function {unknown[0]}")
        if mode == "required" and not names:
            raise ToolError(f"{choosing}: a call is required, and there are no tools")
        return [] if mode == "none" else [by_name[name] for name in names]
