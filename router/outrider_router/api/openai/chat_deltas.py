"""Writes a choice's reasoning, text and calls as OpenAI's message, or as its deltas."""

from collections.abc import Iterable, Set
from typing import Any

from outrider_router.api.openai.base_formatter import FINISH_REASONS
from outrider_router.api.tools.custom_input import CustomInput
from outrider_router.outputs.chat_events import (
    ChatEvent,
    Reasoning,
    Text,
    ToolCall,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from outrider_router.outputs.detokenizer import FinishReason

_Delta = dict[str, Any]


class DeltaBuilder:
    """One choice's deltas. Given a whole output's parts, its one delta is the message.

    A stream cannot take a call back, and clients run any call whose arguments parse. So a
    function's arguments are never empty, and their last brace waits until the call is whole.
    A custom call and a `function_call` are sent only once they are whole: no input is invalid
    for the first, and the second has no index to tell it from an earlier attempt.
    """

    def __init__(
        self, echoed: str, custom_tools: Set[str], *, with_reasoning: bool, as_function_call: bool
    ) -> None:
        self._custom_tools = custom_tools
        self._with_reasoning = with_reasoning
        self._as_function_call = as_function_call
        self._opening: _Delta = {"role": "assistant", "content": echoed}
        self._sent_calls = 0
        self._call = ToolCallStart("", "")  # the open one
        self._unsent_arguments: list[str] = []
        self._is_call_begun = False  # the client has some of it
        self._has_broken_call = False

    def delta(self, events: Iterable[ChatEvent | ToolCall]) -> _Delta:
        # The role goes once: OpenAI's client joins the strings that deltas repeat.
        delta, self._opening = self._opening, {}
        for event in events:
            match event:
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._with_reasoning:
                    # vLLM's clients read the first name, and DeepSeek's the second.
                    text = delta.get("reasoning", "") + text
                    delta["reasoning"] = delta["reasoning_content"] = text
                case ToolCallArguments(text):
                    self._add_arguments(delta, text)
                case ToolCallStart():
                    self._call, self._unsent_arguments, self._is_call_begun = event, [], False
                case ToolCallEnd(is_whole=True):
                    self._send(delta, "".join(self._unsent_arguments))
                case ToolCallEnd():
                    self._has_broken_call |= self._is_call_begun
                case ToolCall(call_id, name, arguments):
                    self._begin(delta, ToolCallStart(call_id, name), arguments)
        return delta

    def finish_reason(self, finish: FinishReason | None) -> str | None:
        if finish is not FinishReason.TOOL_CALLS:
            return FINISH_REASONS[finish]
        if self._has_broken_call:  # `tool_calls` would say that all of them are whole
            return "stop"
        return "function_call" if self._as_function_call else "tool_calls"

    def _add_arguments(self, delta: _Delta, text: str) -> None:
        unsent = self._unsent_arguments
        unsent.append(text)
        if self._as_function_call or self._call.name in self._custom_tools or text.isspace():
            return
        text = "".join(unsent)
        ready = text.rstrip().removesuffix("}")
        self._unsent_arguments = [text[len(ready) :]]
        if ready:
            self._send(delta, ready)

    def _send(self, delta: _Delta, arguments: str) -> None:
        if not self._is_call_begun:
            self._is_call_begun = True
            self._begin(delta, self._call, arguments)
        elif "tool_calls" in delta:
            delta["tool_calls"][-1]["function"]["arguments"] += arguments
        elif arguments:
            function = {"arguments": arguments}
            delta["tool_calls"] = [{"index": self._sent_calls - 1, "function": function}]

    def _begin(self, delta: _Delta, call: ToolCallStart, arguments: str) -> None:
        kind, called = "function", {"name": call.name, "arguments": arguments}
        if self._as_function_call:
            delta["function_call"] = called
            return
        if call.name in self._custom_tools:
            reader = CustomInput()
            kind, called = "custom", {"name": call.name, "input": reader.feed(arguments)}
            called["input"] += reader.finish()
        entry = {"index": self._sent_calls, "id": call.id, "type": kind, kind: called}
        delta.setdefault("tool_calls", []).append(entry)
        self._sent_calls += 1
