"""From a request and its conversation to a `Chat`, and on to the engine's request."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from pydantic import TypeAdapter

from outrider_router.api.app_state import AppState
from outrider_router.api.chat_rendering import count_prompt_tokens, render_chat, render_prompt
from outrider_router.api.openai_responses.chat_messages import (
    to_messages,
    without_earlier_reasoning,
)
from outrider_router.api.openai_responses.conversation import Conversation
from outrider_router.api.openai_responses.request.body import ResponsesBody
from outrider_router.api.openai_responses.request.tools import Tool
from outrider_router.api.openai_responses.toolset import Toolset
from outrider_router.api.openai_responses.truncation import prompt_room, truncated
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.generate_request import GenerateRequest

_TOOLS = TypeAdapter(list[Tool])


@dataclass(frozen=True)
class PreparedChat:
    """A request's chat, truncated if it asks for that, with the tools that it offers."""

    chat: Chat
    toolset: Toolset
    strict_by_default: set[str]
    has_instructions: bool

    @classmethod
    async def of(cls, body: ResponsesBody, conversation: Conversation, app_state: AppState) -> Self:
        def translate() -> tuple[Chat, Toolset, set[str]]:
            added = [tool for item in conversation.items for tool in item.get("tools", ())]
            toolset = Toolset(body.tools, _TOOLS.validate_python(added), body.choice)
            implied = toolset.strict_by_default() if app_state.engine.grammars.enabled else set()
            return _to_chat(body, conversation, toolset, app_state), toolset, implied

        chat, toolset, implied = await app_state.engine.run_in_thread(translate)
        room = prompt_room(app_state.engine.limits, body.max_output_tokens)

        async def fits(messages: list[Message]) -> bool:
            return await count_tokens(replace(chat, messages=messages), app_state, room) <= room

        if body.truncation == "auto":
            chat = replace(chat, messages=await truncated(chat.messages, fits))
        return cls(chat, toolset, implied, bool(body.instructions))

    async def render(self, base: GenerateRequest, app_state: AppState) -> GenerateRequest:
        """Tools that leave `strict` unset are strict, unless their grammar does not compile."""

        async def with_strict(names: set[str]) -> GenerateRequest:
            chat = replace(self.chat, strict_tools={*self.chat.strict_tools, *names})
            rendering = render_chat(
                lambda _: chat, base, app_state, has_instructions=self.has_instructions
            )
            return (await rendering).request

        if self.strict_by_default:
            with suppress(InvalidRequestError):
                request = await with_strict(self.strict_by_default)
                if request.sampling.grammar:
                    with app_state.engine.count_request():
                        await app_state.engine.grammars.check(request.sampling.grammar)
                return request
        return await with_strict(set())


async def count_tokens(chat: Chat, app_state: AppState, stop_after: int | None = None) -> int:
    prompt = await render_prompt(lambda _: chat, app_state)
    return await count_prompt_tokens(prompt, app_state, stop_after=stop_after)


def _to_chat(
    body: ResponsesBody, conversation: Conversation, toolset: Toolset, app_state: AppState
) -> Chat:
    messages = to_messages(body.instructions, conversation.items)
    if body.reasoning.context == "current_turn":
        messages = without_earlier_reasoning(messages)
    # Agent SDKs send a verbosity to any model, so a template that ignores it is no error.
    variables = {"verbosity": body.text.verbosity} | body.chat_template_kwargs
    budget = body.thinking_token_budget
    return Chat(
        app_state.engine.chat_template,
        messages,
        markdown_images=False,
        tools=toolset.functions(),
        required_tools=list(toolset.offered) if body.choice.mode == "required" else None,
        strict_tools=toolset.declared_strict(),
        custom_tools=toolset.custom_grammars(),
        parallel_calls=body.parallel_tool_calls and not body.choice.single,
        output_format=body.text.format.grammar(),
        system_in_place=True,
        keep_all_reasoning=body.reasoning.context == "all_turns",
        reasoning_effort=body.reasoning.effort,
        thinking_budget=None if budget == -1 else budget,
        variables={name: value for name, value in variables.items() if value is not None},
    )
