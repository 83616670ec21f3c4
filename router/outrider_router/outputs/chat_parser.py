"""The parser of a chat's output: the reasoning parser, and the tool parser after it."""

import secrets

from outrider_router.outputs.chat_events import (
    ChatEvent,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from outrider_router.outputs.reasoning_parser import ReasoningParser
from outrider_router.outputs.tool_parser import ToolParser


class ChatParser:
    """Splits one choice's text into reasoning, content and tool calls, as it arrives."""

    def __init__(
        self, reasoning: ReasoningParser, tools: ToolParser | None, call_id_length: int | None
    ) -> None:
        self.reasoning, self.tools = reasoning, tools
        self.reasoning_tokens = 0
        self._call_id_length = call_id_length
        self._in_call = False

    @property
    def calls_are_whole(self) -> bool:
        return self.tools is not None and self.tools.calls_are_whole

    def feed(self, delta: str, *, last: bool) -> list[ChatEvent]:
        was_reasoning = self.reasoning.in_reasoning
        reasoning, text = self.reasoning.feed(delta, last=last)
        self.reasoning_tokens += was_reasoning or self.reasoning.in_reasoning
        events: list[ChatEvent] = [Reasoning(reasoning)] if reasoning else []
        for item in self.tools.feed(text, last=last) if self.tools else filter(None, [text]):
            if self._in_call and (isinstance(item, str) or item.name is not None):
                events.append(ToolCallEnd(True))
                self._in_call = False
            if isinstance(item, str):
                events.append(Text(item))
                continue
            if item.name is not None:
                digits, length = secrets.token_hex(12), self._call_id_length
                call_id = digits[:length] if length else f"call_{digits}"
                events.append(ToolCallStart(call_id, item.name))
                self._in_call = True
            if item.arguments:
                events.append(ToolCallArguments(item.arguments))
        if last and self._in_call:
            events.append(ToolCallEnd(self.calls_are_whole))
        return events
