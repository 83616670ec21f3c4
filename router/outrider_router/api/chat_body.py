"""The request of OpenAI's /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from outrider_router.api.bodies import Body, FreeObject, at_most
from outrider_router.api.openai import OpenAIBody
from outrider_router.chat.turn import PreparedTurn, Turn
from outrider_router.errors import InvalidRequestError, ToolError
from outrider_router.options import Settings
from outrider_router.query import Query, Templated


def _joined_parts(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    texts = [p.get("text", p.get("refusal")) if isinstance(p, dict) else None for p in value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "".join(map(str, texts))


def _tool_choice(value: Any) -> str | list[str]:
    """A mode, or the names of which one must be called."""
    if isinstance(value, str):
        return value if value in ("auto", "none", "required") else [value]
    function = value.get("function") if isinstance(value, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return [function["name"]]
    raise ValueError("must be auto, none, required, or name a function")


class CalledFunction(Body):
    name: str
    arguments: str | FreeObject = "{}"


class ToolCall(Body):
    id: str = ""
    function: CalledFunction


class Message(Body):
    role: str = Field(min_length=1, examples=["user"])
    content: Annotated[
        str | None, BeforeValidator(_joined_parts, str | list[dict[str, str]] | None)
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
    description: str | None = None
    parameters: FreeObject | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "arguments")
    )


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
    ] = "auto"
    parallel_tool_calls: bool = True
    tool_prompt: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: FreeObject = {}  # noqa: RUF012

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
        if continues is None:  # as in TGI
            unfinished = last.role == "assistant" and last.content and not last.tool_calls
            continues = bool(unfinished) and self.add_generation_prompt is None
        if continues and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message excludes add_generation_prompt")
        tools = [] if self.tool_choice == "none" else self.tools
        return Turn(
            [message.for_template() for message in self.messages],
            tools=[tool.model_dump(exclude_none=True) for tool in tools],
            required_tools=self._required_tools(),
            parallel_calls=self.parallel_tool_calls and isinstance(self.tool_choice, str),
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
        query.sampling.grammar = prepared.grammar
        return replace(query, visible_ids=prepared.visible_ids)

    def _required_tools(self) -> list[str] | None:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ToolError("tools: two functions have the same name")
        if self.tool_choice in ("auto", "none"):
            return None
        required: list[str] = names if self.tool_choice == "required" else self.tool_choice
        if not required or required[0] not in names:
            raise ToolError(f"tool_choice: tools has no function {(required or ['at all'])[0]}")
        return required
