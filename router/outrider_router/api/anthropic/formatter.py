"""The response of /v1/messages, whole or as events."""

from collections.abc import Iterator, Set
from typing import Any, ClassVar

import msgspec

from outrider_router.api.anthropic.block_events import BlockEvents, Event
from outrider_router.api.anthropic.body import MessagesBody
from outrider_router.api.anthropic.errors import request_id_header
from outrider_router.api.anthropic.signatures import signature_for
from outrider_router.api.generation import ResponseFormatter
from outrider_router.engine.request_output import CompletionOutput, RequestOutput
from outrider_router.outputs.chat_events import MessagePart, Reasoning, Text
from outrider_router.outputs.detokenizer import FinishReason, OutputToken


class MessageFormatter(ResponseFormatter):
    """Writes one message."""

    names_events: ClassVar = True
    keep_alive_event: ClassVar = {"type": "ping"}

    def __init__(
        self, body: MessagesBody, message_id: str, model: str, eager_tools: Set[str]
    ) -> None:
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks = BlockEvents(eager_tools, omits_thinking=self._omits_thinking)

    def headers(self) -> dict[str, str]:
        return request_id_header()

    def full_response(self, output: RequestOutput) -> object:
        (completion,) = output.outputs
        content = [self._block(part) for part in completion.parts() if self._max_tokens]
        usage = self._usage(completion)
        return {**self._head, "content": content, **self._stop(completion), "usage": usage}

    def opening_events(self, output: RequestOutput) -> Iterator[Event]:
        usage = _prompt_usage(output.outputs[0]) | {"output_tokens": 0}
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def stream_events(self, completion: CompletionOutput, token: OutputToken) -> Iterator[Event]:
        for event in token.events if self._max_tokens else ():
            yield from self._blocks.add(event)

    def final_events(self, output: RequestOutput) -> Iterator[Event]:
        (completion,) = output.outputs
        yield from self._blocks.close()
        usage = self._usage(completion)
        yield {"type": "message_delta", "delta": self._stop(completion), "usage": usage}
        yield {"type": "message_stop"}

    def _block(self, part: MessagePart) -> dict[str, Any]:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Reasoning):
            shown, omitted = ("", part.text) if self._omits_thinking else (part.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature_for(omitted)}
        arguments = msgspec.Raw(part.arguments)
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}

    def _stop(self, completion: CompletionOutput) -> dict[str, str | None]:
        finish, sequence = completion.tokens[-1].finish, None
        if finish is FinishReason.LENGTH or not self._max_tokens:
            ran_out = completion.max_new_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if ran_out else "max_tokens"
        elif finish is FinishReason.TOOL_CALLS:
            reason = "end_turn" if self._blocks.has_sent_broken_call else "tool_use"
        else:
            sequence = completion.stop_string
            reason = "end_turn" if sequence is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, completion: CompletionOutput) -> dict[str, Any]:
        count = min(len(completion.tokens), self._max_tokens)
        details = {"thinking_tokens": min(completion.reasoning_tokens, count)}
        return _prompt_usage(completion) | {
            "output_tokens": count,
            "output_tokens_details": details,
        }


def _prompt_usage(completion: CompletionOutput) -> dict[str, Any]:
    """The three add up to the prompt. Caching is free, so no token counts as a cache write."""
    return {
        "input_tokens": len(completion.prompt_ids) - completion.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": completion.cached_tokens,
    }
