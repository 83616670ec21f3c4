"""Builds a response's output items, and their stream events, from the chat's events."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

from outrider_router.api.openai_responses.encrypted_content import encode_reasoning
from outrider_router.api.openai_responses.ids import new_id
from outrider_router.api.openai_responses.request.input_items import Item
from outrider_router.api.openai_responses.request.tools import CustomTool
from outrider_router.api.openai_responses.toolset import FlatTool
from outrider_router.api.tools.custom_input import CustomInput
from outrider_router.outputs.chat_events import (
    ChatEvent,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)

Event = dict[str, Any]  # without its sequence number

# What each kind of item calls its events, and its text in the last of them.
_STREAMS = {
    "message": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}


class _OpenItem:
    """An item that is being written."""

    def __init__(self, kind: str, output_index: int, fields: Item) -> None:
        self.kind, self.output_index = kind, output_index
        self.head = {"id": new_id(kind), "type": kind, **fields}
        self.has_part = kind in ("message", "reasoning")
        self.place = {"item_id": self.head["id"], "output_index": output_index}
        if self.has_part:
            self.place["content_index"] = 0
        self.pieces: list[str] = []
        self.logprobs: list[object] = []
        self._delta_type = f"{_STREAMS[kind][0]}.delta"

    def delta(self, text: str, logprobs: Sequence[object] = ()) -> Event:
        self.pieces.append(text)
        event = {"type": self._delta_type, **self.place, "delta": text}
        if self.kind == "message":
            self.logprobs += logprobs
            event["logprobs"] = logprobs
        return event

    def part(self, text: str) -> dict[str, Any]:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = list(self.logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def item(self, status: str, text: str) -> Item:
        if not self.has_part:
            return self.head | {"status": status, _STREAMS[self.kind][1]: text}
        content = [] if status == "in_progress" else [self.part(text)]
        return self.head | {"status": status, "content": content}

    def item_event(self, step: str, item: Item) -> Event:
        kind = f"response.output_item.{step}"
        return {"type": kind, "output_index": self.output_index, "item": item}


class OutputItems:
    """One response's output. `items` has those that have ended, and never a broken call."""

    def __init__(self, tools: Mapping[str, FlatTool], *, encodes_reasoning: bool) -> None:
        self.items: list[Item] = []
        self._tools, self._encodes_reasoning = tools, encodes_reasoning
        self._open: _OpenItem | None = None
        self._custom_input: CustomInput | None = None
        self._broken: list[Event] = []
        self._begun = 0

    @property
    def is_in_message(self) -> bool:
        return self._open is not None and self._open.kind == "message"

    def add(self, event: ChatEvent, logprobs: Sequence[object] = ()) -> Iterator[Event]:
        """`logprobs` are those of a `Text`."""
        if isinstance(event, Text):
            current = self._open
            if current is None or current.kind != "message":
                current = yield from self._begin("message", {"role": "assistant"})
            yield current.delta(event.text, logprobs)
        elif isinstance(event, Reasoning):
            current = self._open
            if current is None or current.kind != "reasoning":
                current = yield from self._begin("reasoning", {"summary": []})
            yield current.delta(event.text)
        elif isinstance(event, ToolCallStart):
            yield from self._begin_call(event)
        elif self._open is not None:
            custom = self._custom_input
            if isinstance(event, ToolCallArguments):
                if text := custom.feed(event.text) if custom else event.text:
                    yield self._open.delta(text)
            elif event.is_whole:
                if custom and (rest := custom.finish()):
                    yield self._open.delta(rest)
                yield from self._close("completed")
            else:
                self._drop_call(self._open)

    def end(self, *, is_complete: bool) -> Iterator[Event]:
        """Closes what is open."""
        if self._open is not None and not self._open.has_part:
            self._drop_call(self._open)
        if is_complete and not self.items and self._open is None:  # clients expect an item
            yield from self._begin("message", {"role": "assistant"})
        yield from self._close("completed" if is_complete else "incomplete")
        # OpenAI's SDK refuses to complete a response that has an item with no end. Otherwise a
        # broken call gets none, since Codex runs each call that ends, whatever its status.
        if is_complete:
            yield from self._broken

    def _begin(self, kind: str, fields: Item) -> Generator[Event, None, _OpenItem]:
        yield from self._close("completed")
        self._open = opened = _OpenItem(kind, self._begun, fields)
        self._begun += 1
        yield opened.item_event("added", opened.item("in_progress", ""))
        if opened.has_part:
            yield {"type": "response.content_part.added", **opened.place, "part": opened.part("")}
        return opened

    def _begin_call(self, start: ToolCallStart) -> Iterator[Event]:
        fields, is_custom = {"call_id": start.id, "name": start.name}, False
        if known := self._tools.get(start.name):
            fields["name"], is_custom = known.tool.name, isinstance(known.tool, CustomTool)
            if known.namespace:
                fields["namespace"] = known.namespace.name
        self._custom_input = CustomInput() if is_custom else None
        yield from self._begin("custom_tool_call" if is_custom else "function_call", fields)

    def _drop_call(self, call: _OpenItem) -> None:
        """Its end, if it gets one, has nothing that could run: no input, or invalid JSON."""
        unusable = "{" if call.kind == "function_call" else ""
        self._broken.append(call.item_event("done", call.item("incomplete", unusable)))
        self._open = None

    def _close(self, status: str) -> Iterator[Event]:
        closing, self._open = self._open, None
        if closing is None:
            return
        text, (name, field) = "".join(closing.pieces), _STREAMS[closing.kind]
        item, done = closing.item(status, text), {"type": f"{name}.done", **closing.place}
        if closing.kind == "message":
            done["logprobs"] = closing.logprobs
        elif closing.kind == "function_call":
            done["name"] = item["name"]
        elif closing.kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(text)
        self.items.append(item)
        yield done | {field: text}
        if closing.has_part:
            part = item["content"][0]
            yield {"type": "response.content_part.done", **closing.place, "part": part}
        yield closing.item_event("done", item)
