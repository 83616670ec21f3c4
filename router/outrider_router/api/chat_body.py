"""The request of OpenAI's /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from outrider_router.api.bodies import Body, at_most
from outrider_router.api.openai import OpenAIBody
from outrider_router.chat.turn import PreparedTurn, Turn
from outrider_router.errors import InvalidRequestError, ToolError
from outrider_router.images.links import link
from outrider_router.options import Settings
from outrider_router.query import Query, Templated


def _joined_parts(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return "".join(_part(index, part) for index, part in enumerate(value))


def _part(index: int, part: Any) -> str:
    match part:
        case {"image_url": {"url": str(url)} | str(url)}:
            return link(url)
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise ValueError(
        f"part {index}: "
        'only parts like {"type": "text", "text": "..."} and '
        '{"type": "image_url", "image_url": {"url": "..."}} are supported'
    )


class ToolChoice(NamedTuple):
    mode: str  # auto, none or required
    names: list[str] | None = None  # the tools that it is limited to
    single: bool = False


def _tool_choice(value: Any) -> ToolChoice:
    match value:
        case "auto" | "none" | "required":
            return ToolChoice(value)
        case str(name) | {"function": {"name": str(name)}}:
            return ToolChoice("required", [name], single=True)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return ToolChoice(mode, [_function_name(tool) for tool in tools])
    raise ValueError("must be auto, none or required, name a function, or give allowed_tools")


def _function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise ValueError("each of allowed_tools must name a function")


class CalledFunction(Body):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: str = Field(min_length=1, examples=["user"])
    content: Annotated[
        str | None, BeforeValidator(_joined_parts, str | list[dict[str, Any]] | None)
    ] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], max_length=256)
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates test for keys, so only those that say something are there."""
        fields = {key: value for key, value in self.model_dump().items() if value}
        return fields | {"content": self.content or ""}


class Function(Body):
    name: str = Field(pattern="^[A-Za-z0-9_.:/-]{1,128}$")
    # Never absent, because some templates print them unconditionally.
    description: str = ""
    parameters: dict[str, Any] = Field(
        default={"type": "object", "properties": {}},
        validation_alias=AliasChoices("parameters", "arguments"),
    )
    strict: bool = Field(default=False, exclude=True)


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAIBody):
    messages: list[Message] = Field(min_length=1, max_length=8192)
    max_tokens: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0)
    tools: list[Tool] = Field(default=[], max_length=512)
    tool_choice: Annotated[
        Any, PlainValidator(_tool_choice, json_schema_input_type=str | dict[str, Any])
    ] = Field(default_factory=lambda: ToolChoice("auto"))
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    unsupported: ClassVar = OpenAIBody.unsupported | {
        "functions": ([],),
        "audio": (),
        "modalities": (["text"],),
        "echo": (False,),
    }

    def to_turn(self) -> Turn:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise InvalidRequestError(f"messages.{index}.content: Field required")
        last, continues = self.messages[-1], self.continue_final_message
        messages = [message.for_template() for message in self.messages]
        if continues is None:  # as in TGI
            unfinished = last.role == "assistant" and last.content and not last.tool_calls
            continues = bool(unfinished) and self.add_generation_prompt is None
            if continues:
                messages[-1]["content"] = messages[-1]["content"].rstrip()
        if continues and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message excludes add_generation_prompt")
        tools = self._offered_tools()
        required = self.tool_choice.mode == "required"
        return Turn(
            messages,
            tools=[tool.model_dump() for tool in tools],
            required_tools=[tool.function.name for tool in tools] if required else None,
            strict_tools={tool.function.name for tool in tools if tool.function.strict},
            parallel_calls=self.parallel_tool_calls and not self.tool_choice.single,
            tool_prompt=self.tool_prompt,
            answer_format=self.response_format.part if self.response_format else None,
            add_generation_prompt=not continues and self.add_generation_prompt is not False,
            continue_final_message=continues,
            variables=self.chat_template_kwargs,
        )

    def to_query(self, prepared: PreparedTurn, settings: Settings) -> Query:
        at_most("top_logprobs", self.top_logprobs, settings.max_top_n_tokens)
        query = self._openai_query([Templated(prepared.text)], self.max_tokens, settings)
        query.sampling.top_logprobs = self.top_logprobs if self.logprobs else 0
        query.sampling.raw_logprobs = self.logprobs
        query.sampling.grammar = prepared.grammar
        stops = () if prepared.is_forced else query.stops  # they would break the call
        return replace(query, stops=stops, visible_ids=prepared.visible_ids)

    def _offered_tools(self) -> list[Tool]:
        mode, allowed, _ = self.tool_choice
        by_name = {tool.function.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise ToolError("tools: two functions have the same name")
        names = list(by_name) if allowed is None else list(dict.fromkeys(allowed))
        if unknown := [name for name in names if name not in by_name]:
            raise ToolError(f"tool_choice: tools has no function {unknown[0]}")
        if mode == "required" and not names:
            raise ToolError("tool_choice: a call is required, and there are no tools")
        return [] if mode == "none" else [by_name[name] for name in names]
