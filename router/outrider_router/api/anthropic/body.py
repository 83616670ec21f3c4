"""The requests of /v1/messages and /v1/messages/count_tokens."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from outrider_router.api.anthropic.blocks import Texts, only
from outrider_router.api.anthropic.messages import (
    EffortConfig,
    Message,
    SystemMessage,
    clear_thinking,
    for_template,
)
from outrider_router.api.anthropic.models import adapter_for
from outrider_router.api.anthropic.tools import Tool, ToolChoice, offered_tools
from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, Unsupported, at_most
from outrider_router.api.chat_only_fields import ONLY_IN_CHAT, chat_only_fields
from outrider_router.api.grammar_fields import parse_constraint
from outrider_router.api.sampling_fields import Phrase, V1SamplingFields
from outrider_router.api.tools.names import MAX_TOOLS
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.generate_request import GenerateRequest
from outrider_router.inputs.structured_output.grammar import Subgrammar


class Thinking(Body):
    """Whether the model thinks, for how long at most, and whether the client is shown it."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class JsonFormat(Body):
    """The JSON Schema that the answer must fit."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    """The effort, and the answer's format."""

    format: JsonFormat | None = None


class KeptTurns(Body):
    """How many of the last turns keep their thinking."""

    type: Literal["thinking_turns", "all"]
    value: int = Field(default=1, ge=1)


class ClearThinking(Body):
    """Leaves the thinking of older turns out of the prompt."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[
        KeptTurns,
        BeforeValidator(lambda v: {"type": v} if v == "all" else v, KeptTurns | Literal["all"]),
    ] = KeptTurns(type="thinking_turns")


class ContextManagement(Body):
    """Edits to the conversation, made before it is rendered."""

    edits: list[Annotated[ClearThinking, only("clear_thinking_20251015")]] = Field(
        default=[], max_length=8
    )


class PromptBody(Body):
    """The body of /v1/messages/count_tokens: all that decides the prompt."""

    model: str | None = Field(default=None, max_length=1024)
    messages: list[Message] = Field(min_length=1, max_length=8192)
    system: Texts = []  # noqa: RUF012
    tools: list[Annotated[Tool, only("custom")]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = Field(default=None, description="Unset: as the model's template.")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = Field(
        default=None, description="Now `output_config.format`."
    )
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    unsupported: ClassVar = {
        "compaction": Unsupported("ask the model for a summary in a message"),
        "container": Unsupported("there is no code execution"),
        "mcp_servers": Unsupported("connect to them in the client, and send their tools", ([],)),
        "resumption": Unsupported("continue with an assistant message", ({"type": "disabled"},)),
        "server_timeout_minutes": Unsupported("a request ends when its client leaves"),
        "thread": Unsupported("conversations are not stored; send all the messages"),
        # Those of chat completions.
        **chat_only_fields("output_config.format"),
        "ignore_eos": Unsupported(ONLY_IN_CHAT, (False,)),
        "include_stop_str_in_output": Unsupported("it is in stop_sequence", (False,)),
        "parallel_tool_calls": Unsupported("use tool_choice.disable_parallel_tool_use", (True,)),
        "reasoning_effort": Unsupported("use output_config.effort"),
        "thinking_token_budget": Unsupported("use thinking.budget_tokens", (-1,)),
        "top_logprobs": Unsupported(ONLY_IN_CHAT, (0,)),
    }

    def to_chat(self, app_state: AppState) -> Chat:
        """This may take long."""
        messages, continues = self._messages_and_prefill()
        if continues and (self.output_config.format or self.output_format):
            raise InvalidRequestError(
                "output_config.format: cannot be combined with a prefill, as the JSON would "
                "begin again after it; remove the last assistant message"
            )
        tools, thinking = offered_tools(self.tools, self.tool_choice, self.messages), self.thinking
        return Chat(
            app_state.engine.chat_template,
            messages,
            tools=[tool.for_template() for tool in tools],
            required_tools=self.tool_choice.required_tools(tools),
            strict_tools={tool.name for tool in tools if tool.strict},
            parallel_calls=self.tool_choice.allows_parallel_calls,
            output_format=self._output_format(),
            markdown_images=False,
            system_in_place=True,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            reasoning_effort=self._effort(),
            enable_thinking=thinking.is_on if thinking else None,
            thinking_budget=thinking.budget_tokens if thinking and thinking.is_on else None,
            variables={k: v for k, v in self.chat_template_kwargs.items() if v is not None},
        )

    def _messages_and_prefill(self) -> tuple[list[dict[str, Any]], bool]:
        """The messages, and whether the last is a prefill, which the model continues."""
        messages, continues = for_template(self.system, self.messages), False
        for edit in self.context_management.edits:
            if edit.keep.type != "all":
                clear_thinking(messages, edit.keep.value)
        if messages and (last := messages[-1])["role"] == "assistant" and "tool_calls" not in last:
            last["content"] = last["content"].rstrip()
            if not (continues := bool(last["content"])):
                messages.pop()
        if not messages:
            raise InvalidRequestError("messages: all of them are empty")
        return messages, continues

    def _effort(self) -> str | None:
        """A system message's replaces the request's."""
        later = (one.output_config for one in self.messages if isinstance(one, SystemMessage))
        efforts = [one.effort for one in (self.output_config, *later) if one.effort]
        return efforts[-1] if efforts else None

    def _output_format(self) -> Subgrammar | None:
        if self.output_config.format and self.output_format:
            raise InvalidRequestError("output_format: cannot be combined with output_config.format")
        if (given := self.output_config.format or self.output_format) is None:
            return None
        return parse_constraint("output_config.format", "json_schema", {"schema": given.schema_})


class MessagesBody(PromptBody, V1SamplingFields):
    """The body of /v1/messages."""

    max_tokens: int = Field(ge=0, description="The output also ends where the context does.")
    stream: bool = False
    stop_sequences: list[Phrase] = Field(default=[], max_length=1024)

    def to_request(self, app_state: AppState) -> GenerateRequest:
        """Without its prompt."""
        stops = [*self.stop_sequences, *self.stop]
        at_most("stop_sequences", len(stops), app_state.config.request.max_stop_sequences)
        return replace(
            self._v1_request([], app_state),
            max_new_tokens=max(self.max_tokens, 1),  # with 0 the prompt is cached, and no more
            stops=stops,
            model=adapter_for(self.model, app_state),
        )
