"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from fastapi import Response

from outrider_router.api.app_state import AppState
from outrider_router.api.generation import GenerationResponse
from outrider_router.api.openai.base_formatter import OpenAIFormatter
from outrider_router.api.openai.chat_body import ChatBody
from outrider_router.api.openai.chat_deltas import DeltaBuilder
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.inputs.chat.renderer import RenderedChat
from outrider_router.inputs.media import markers
from outrider_router.outputs.detokenizer import OutputToken


async def create_chat_completion(body: ChatBody, app_state: AppState) -> Response:
    body = app_state.defaults.fill(body)
    rendered = await body.render(app_state)
    formatter = _ChatFormatter(body, rendered, app_state)
    return GenerationResponse(app_state, rendered.request, formatter, stream=body.stream)


class _ChatFormatter(OpenAIFormatter):
    """Writes a chat completion, or its chunks."""

    _counts_reasoning = True

    def __init__(self, body: ChatBody, rendered: RenderedChat, app_state: AppState) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, rendered.request, app_state, "chatcmpl", kind)
        new_builder = partial(
            DeltaBuilder,
            body.echoed_text(),
            {tool.name for tool in body.tools if tool.custom},
            with_reasoning=body.include_reasoning,
            as_function_call=bool(body.functions),
        )
        self._deltas = [new_builder() for _ in range(body.n)]
        self._prompt = rendered.prompt.text if body.return_prompt_text else None
        self._has_begun = False

    def full_response(self, output: RequestOutput) -> object:
        choices = []
        for completion in output.outputs:
            message = self._deltas[completion.index].delta(completion.parts())
            for call in message.get("tool_calls", ()):
                del call["index"]
            if message.keys() & {"tool_calls", "function_call"}:
                message["content"] = message["content"] or None
            choices.append(self._choice(completion, completion.tokens) | {"message": message})
        return self._response(choices, output) | self._prompt_fields(output.outputs[0])

    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterator[object]:
        index = completion.index
        delta = self._deltas[index].delta(token.events)
        self._sent[index] += 1
        if delta or token.finish or self._logprobs.is_requested:
            choice = self._choice(completion, [token]) | {"delta": delta}
            chunk = self._chunk(choice, completion)
            if not self._has_begun:
                chunk |= self._prompt_fields(completion)
                self._has_begun = True
            yield chunk

    def _prompt_fields(self, completion: CompletionOutput) -> dict[str, Any]:
        report = self._logprobs.prompt_fields(completion)
        if self._prompt is not None:
            segments, items = markers.split(self._prompt)
            report["prompt_text"] = markers.join(segments, list(map(markers.label_of, items)))
        return report

    def _choice(
        self, completion: CompletionOutput, tokens: Sequence[OutputToken]
    ) -> dict[str, Any]:
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": [self._logprob(token) for token in tokens if not token.special]}
        reason = self._deltas[completion.index].finish_reason(tokens[-1].finish)
        choice = {"index": completion.index, "logprobs": logprobs, "finish_reason": reason}
        return choice | self._logprobs.output_fields(tokens)

    def _logprob(self, token: OutputToken) -> dict[str, Any]:
        def entry(token_id: int, logprob: float) -> dict[str, Any]:
            name, raw = self._logprobs.name(token_id), self._vocabulary.bytes_of(token_id)
            return {"token": name, "logprob": logprob, "bytes": list(raw)}

        top = [entry(*pair) for pair in self._logprobs.alternatives(token)]
        return entry(token.id, token.logprob) | {"top_logprobs": top}
