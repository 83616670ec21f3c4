"""The request of OpenAI's /v1/chat/completions."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.chat_rendering import render_chat
from outrider_router.api.openai.base_body import OpenAIBody
from outrider_router.api.openai.field_tables import REFUSED_IN_CHAT
from outrider_router.api.openai.messages import Message, for_template
from outrider_router.api.openai.tools import ToolFields
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.renderer import Chat, RenderedChat
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.media import markers


class ChatBody(OpenAIBody, ToolFields):
    """The body of /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1, max_length=8192)
    max_tokens: int | None = Field(
        default=None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )

    # For the chat template.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = Field(default=None, pattern="^[a-z_]{1,32}$", examples=["low"])
    thinking_token_budget: int = Field(default=-1, ge=-1, lt=2**31, description="-1: no limit.")
    verbosity: Literal["low", "medium", "high"] | None = None
    documents: list[dict[str, Any]] = []  # noqa: RUF012
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    chat_template: str | None = Field(default=None, min_length=1, max_length=1 << 18)

    # What the response has.
    logprobs: bool | None = None
    top_logprobs: int = Field(default=0, ge=0)
    echo: bool = False
    include_reasoning: bool = True
    return_prompt_text: bool = False

    unsupported: ClassVar = REFUSED_IN_CHAT

    @property
    def top_count(self) -> int | None:
        implied = self.logprobs is None and bool(self.top_logprobs or self.logprob_token_ids)
        return self.top_logprobs if self.logprobs or implied else None

    def _template(self, app_state: AppState) -> ChatTemplate:
        if self.chat_template is None:
            return app_state.engine.chat_template
        if not app_state.config.request.trust_request_chat_template:
            raise InvalidRequestError(
                "chat_template: a request's own is run only on a server that has "
                "--trust-request-chat-template"
            )
        return app_state.engine.chat_template.with_source(self.chat_template)

    async def render(self, app_state: AppState) -> RenderedChat:
        at_most("top_logprobs", self.top_logprobs, app_state.config.request.max_top_n_tokens)
        default = app_state.defaults.max_new_tokens
        limit = self.max_tokens or (default and max(default, self.min_tokens))
        base = replace(self._openai_request([], self.max_tokens, app_state), max_new_tokens=limit)
        return await render_chat(self.to_chat, base, app_state)

    def to_chat(self, app_state: AppState) -> Chat:
        """This may take long."""
        template = self._template(app_state)
        # Not reasoning_effort: SDKs send it to any model, and one that cannot reason needs none.
        required = {"documents": self.documents, "verbosity": self.verbosity in ("low", "high")}
        messages, continues = self._messages_and_prefill()
        tools = self.offered_tools()
        return Chat(
            template,
            messages,
            tools=[tool.for_template() for tool in tools],
            required_tools=[tool.name for tool in tools] if self.requires_call else None,
            strict_tools={tool.name for tool in tools if tool.function and tool.function.strict},
            custom_tools={tool.name: tool.custom.grammar() for tool in tools if tool.custom},
            parallel_calls=self.allows_parallel_calls,
            tool_prompt=self.tool_prompt,
            output_format=self.output_format(),
            add_generation_prompt=not continues and self.add_generation_prompt is not False,
            continue_final_message=continues,
            reasoning_effort=self.reasoning_effort,
            thinking_budget=None if self.thinking_token_budget < 0 else self.thinking_token_budget,
            variables=self._variables(),
            required_variables=list(filter(required.get, required)),
        )

    def echoed_text(self) -> str:
        """What `echo` puts before the output: a last message that is the assistant's."""
        if not (self.echo and self.messages[-1].role == "assistant"):
            return ""
        return "".join(markers.split(self._messages_and_prefill()[0][-1]["content"])[0])

    def _messages_and_prefill(self) -> tuple[list[dict[str, Any]], bool]:
        """The messages, and whether the model continues the last one."""
        messages, continues = for_template(self.messages), self.continue_final_message
        if continues is None:  # as in TGI
            last = messages[-1]
            unfinished = last["role"] == "assistant" and last["content"]
            is_open = "tool_calls" not in last and self.add_generation_prompt is None
            if continues := bool(unfinished) and is_open:
                last["content"] = last["content"].rstrip()
        if continues and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message excludes add_generation_prompt")
        return messages, bool(continues)

    def _variables(self) -> dict[str, Any]:
        variables = {k: v for k, v in self.chat_template_kwargs.items() if v is not None}
        if self.verbosity is not None:
            variables["verbosity"] = self.verbosity
        if self.documents:
            variables["documents"] = self.documents
        return variables
