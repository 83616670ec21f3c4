"""The tools of a request as it gives them, and its `tool_choice`."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PlainValidator, Tag, model_validator

from outrider_router.api.bodies import Body, field_error
from outrider_router.api.openai_responses.request import refusals
from outrider_router.api.openai_responses.request.unions import by_type
from outrider_router.api.tools.custom_format import CustomFormat
from outrider_router.api.tools.names import MAX_TOOLS, ToolName

_NO_HOSTED_TOOLS = (
    '. This server runs no tools itself. In Codex, web_search = "disabled" turns off web search'
)


class FunctionTool(Body):
    """A function that the client runs."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, description="Unset: if the schema allows it.")

    unsupported: ClassVar = refusals.IN_TOOLS

    @model_validator(mode="before")
    @classmethod
    def _not_in_chat_form(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("function") and not fields.get("name"):
            raise field_error("function", "is for chat completions; put its fields in the tool")
        return fields


class CustomTool(Body):
    """A tool whose input is free text, or text in a grammar."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    unsupported: ClassVar = refusals.IN_TOOLS


_Function = Annotated[FunctionTool, Tag("<function>")]
_Custom = Annotated[CustomTool, Tag("<custom>")]
_Member = Annotated[_Function | _Custom, *by_type(("function", "custom"), lambda _: "function")]


class NamespaceTool(Body):
    """A named group of tools, such as those of one MCP server."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS)


Tool = Annotated[
    _Function | _Custom | Annotated[NamespaceTool, Tag("<namespace>")],
    *by_type(("function", "custom", "namespace"), lambda _: "function", _NO_HOSTED_TOOLS),
]


class ToolChoice(NamedTuple):
    """Any form of `tool_choice`."""

    given: str | dict[str, Any]
    mode: str  # auto, none or required
    allowed: list[dict[str, Any]] | None = None  # each has a type, a name and maybe a namespace
    single: bool = False


def _tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value, value)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            if len(tools) > MAX_TOOLS:
                raise ValueError(f"may allow {MAX_TOOLS} tools at most")
            return ToolChoice(value, mode, list(map(_reference, tools)))
        case {"type": "allowed_tools"}:
            raise ValueError("allowed_tools needs tools, and a mode of auto or required")
        case {"type": "namespace"}:
            raise ValueError("give a namespace in allowed_tools")
        case {"type": _}:
            return ToolChoice(value, "required", [_reference(value)], single=True)
    raise ValueError("must be auto, none or required, name a tool, or give allowed_tools")


def _reference(value: Any) -> dict[str, Any]:
    match value:
        case {"type": "function" | "custom" | "namespace", "name": str()}:
            if isinstance(value.get("namespace"), str | None):
                return dict(value)
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            raise ValueError(f"{kind[:64]} is not supported; this server runs no tools itself")
    raise ValueError('a tool is named like {"type": "function", "name": "..."}')


Choice = Annotated[Any, PlainValidator(_tool_choice, json_schema_input_type=str | dict[str, Any])]
