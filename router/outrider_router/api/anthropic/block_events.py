"""Writes a chat's neutral events as the events of content blocks."""

from collections.abc import Iterator, Set
from typing import Any

from outrider_router.api.anthropic.signatures import signature_for
from outrider_router.outputs.chat_events import (
    ChatEvent,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)

Event = dict[str, Any]


class BlockEvents:
    """One stream's content blocks.

    A block cannot be taken back, and clients run every `tool_use` that they have. So a call is held
    until it is whole, unless its tool is one of the `eager_tools`.
    """

    def __init__(self, eager_tools: Set[str], *, omits_thinking: bool) -> None:
        self._eager_tools, self._omits_thinking = eager_tools, omits_thinking
        self.has_sent_broken_call = False
        self._index = -1
        self._open_type: str | None = None
        self._held_call: ToolCallStart | None = None
        self._held: list[str] = []  # that call's arguments, or the omitted thinking

    def add(self, event: ChatEvent) -> Iterator[Event]:
        if isinstance(event, Text):
            if self._open_type != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": event.text})
        elif isinstance(event, Reasoning):
            yield from self._add_reasoning(event.text)
        elif isinstance(event, ToolCallStart):
            yield from self.close()
            if event.name in self._eager_tools:
                yield from self._start_call(event)
            else:
                self._held_call = event
        elif not isinstance(event, ToolCallArguments):
            yield from self._end_call(event.is_whole)
        elif self._held_call:
            self._held.append(event.text)
        else:
            yield self._arguments(event.text)

    def close(self) -> Iterator[Event]:
        """Ends the open block, if there is one."""
        if self._open_type == "thinking":
            yield self._delta({"type": "signature_delta", "signature": signature_for(self._take())})
        if self._open_type is not None:
            self._open_type = None
            yield {"type": "content_block_stop", "index": self._index}

    def _add_reasoning(self, text: str) -> Iterator[Event]:
        if self._open_type != "thinking":
            yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
        if self._omits_thinking:
            self._held.append(text)
        else:
            yield self._delta({"type": "thinking_delta", "thinking": text})

    def _start_call(self, call: ToolCallStart) -> Iterator[Event]:
        return self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})

    def _end_call(self, is_whole: bool) -> Iterator[Event]:
        call, self._held_call, arguments = self._held_call, None, self._take()
        if not is_whole:
            self.has_sent_broken_call |= self._open_type == "tool_use"
            self._open_type = None  # with no stop event, which would report the call as complete
        elif call:
            yield from self._start_call(call)
            yield self._arguments(arguments)
        yield from self.close()

    def _start(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self.close()
        self._index, self._open_type = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _arguments(self, text: str) -> Event:
        return self._delta({"type": "input_json_delta", "partial_json": text})

    def _delta(self, delta: dict[str, str]) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _take(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
