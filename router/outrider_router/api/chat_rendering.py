"""Renders a chat for any dialect: off the event loop, and with the engine's help where needed."""

from collections.abc import Callable

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app_state import AppState
from outrider_router.api.tokenize_response import MAX_CHARACTERS
from outrider_router.engine.request_telemetry import observe_chat
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.renderer import Chat, RenderedChat
from outrider_router.inputs.generate_request import GenerateRequest, TemplatedPrompt
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.prompt_tokens import special_ids
from outrider_router.telemetry.request_context import current_request_context

_CHARACTERS_PER_TOKEN = 8  # above that of real text
_ToChat = Callable[[AppState], Chat]  # a dialect's translation, which may take long


async def render_chat(
    to_chat: _ToChat, base: GenerateRequest, app_state: AppState, *, has_instructions: bool = False
) -> RenderedChat:
    """As `Chat.render`, with the tool chosen if one must be, and a grammar that may compile.

    `has_instructions` tells the trace that the first message was given apart from the history.
    """
    context = current_request_context()

    def observed(app_state: AppState) -> Chat:
        chat = to_chat(app_state)
        observe_chat(context, chat, has_instructions=has_instructions)
        return chat

    chat, rendered = await _render(observed, base, app_state)
    if chat.must_choose_tool:
        name = (await app_state.engine.complete(rendered.request)).outputs[0].text
        _, rendered = await _render(lambda _: chat.with_chosen_tool(name), base, app_state)
    if rendered.fallback_grammar:
        with app_state.engine.count_request():
            try:
                await app_state.engine.grammars.check(rendered.request.sampling.grammar)
            except InvalidRequestError:
                rendered.request.sampling.grammar = rendered.fallback_grammar
    return rendered


async def render_prompt(to_chat: _ToChat, app_state: AppState) -> TemplatedPrompt:
    """The prompt alone. Nothing is generated."""
    return (await _render(to_chat, GenerateRequest([], pb.Sampling()), app_state))[1].prompt


async def count_prompt_tokens(
    prompt: str | TemplatedPrompt, app_state: AppState, *, stop_after: int | None = None
) -> int:
    """With its images, and also if it is too long to run. It may stop once past `stop_after`."""
    engine, tokenizer = app_state.engine, app_state.engine.tokenizer
    with engine.count_request():
        async with engine.expand_media([prompt]) as (found,):
            whole = found.prompt if isinstance(found, MultimodalPrompt) else prompt
        text = whole.text if isinstance(whole, TemplatedPrompt) else whole
        limit = max(MAX_CHARACTERS, _CHARACTERS_PER_TOKEN * engine.limits.max_input_tokens)
        if stop_after is None and len(text) > limit:
            raise InvalidRequestError(f"the prompt to count is over {limit} characters")

        def count() -> int:
            total = sum(map(len, special_ids(whole, tokenizer, None)))
            for chunk in tokenizer.chunks(text):
                total += len(chunk)
                if stop_after is not None and total > stop_after:
                    break
            return total

        return await engine.run_in_thread(count, len(text))


async def _render(
    to_chat: _ToChat, base: GenerateRequest, app_state: AppState
) -> tuple[Chat, RenderedChat]:
    def render() -> tuple[Chat, RenderedChat]:
        chat = to_chat(app_state)
        return chat, chat.render(base, grammars_enabled=app_state.engine.grammars.enabled)

    with (
        app_state.engine.count_request(),
        current_request_context().trace.span("apply_chat_template"),
    ):
        return await app_state.engine.run_in_thread(render)
