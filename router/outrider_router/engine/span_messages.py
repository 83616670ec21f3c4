"""Prompts, chats and outputs in the JSON schemas of OpenTelemetry's GenAI conventions."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.renderer import Chat
from outrider_router.inputs.generate_request import Prompt, TemplatedPrompt
from outrider_router.inputs.media import markers
from outrider_router.outputs.chat_events import MessagePart, Reasoning, ToolCall
from outrider_router.telemetry.content import Content

_Json = dict[str, Any]

_DATA_URL = re.compile(r"data:((?:image|video|audio)/[\w.+-]{1,32})[;,]", re.IGNORECASE)
# Without the credentials, the query and the fragment, any of which may grant access.
_WEB_URL = re.compile(r"(https?://)(?:[^/?#]*@)?([^?#]*)", re.IGNORECASE)


def chat_content(chat: Chat, *, has_instructions: bool) -> Content:
    """As the client sent it. If it `has_instructions`, they are its first message."""
    messages = list(map(_input_message, chat.messages))
    content = {"gen_ai.input.messages": messages}
    if has_instructions:
        content["gen_ai.system_instructions"] = messages.pop(0)["parts"]
    if chat.tools:
        content["gen_ai.tool.definitions"] = [_tool(one["function"], chat) for one in chat.tools]
    return content


def prompt_message(prompt: Prompt) -> _Json:
    text = prompt.text if isinstance(prompt, TemplatedPrompt) else str(prompt)
    return {"role": "user", "parts": list(_content_parts(text, with_markdown=True))}


def output_message(parts: Sequence[MessagePart], finish_reason: str) -> _Json:
    written = list(map(_output_part, parts))
    return {"role": "assistant", "parts": written, "finish_reason": finish_reason}


def _output_part(part: MessagePart) -> _Json:
    if isinstance(part, ToolCall):
        return _tool_call(part.id, part.name, part.arguments)
    return {"type": "reasoning" if isinstance(part, Reasoning) else "text", "content": part.text}


def _input_message(message: Message) -> _Json:
    role = "tool" if message["role"] == "function" else message["role"]
    parts = list(_content_parts(message["content"], with_markdown=role == "user"))
    if role == "tool":
        has_images = any(part["type"] != "text" for part in parts)
        response = parts if has_images else message["content"]
        call_id = message.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": call_id, "response": response}]
    if reasoning := message.get("reasoning_content"):
        parts.insert(0, {"type": "reasoning", "content": reasoning})
    for call in message.get("tool_calls", ()):
        parts.append(
            _tool_call(call["id"], call["function"]["name"], call["function"]["arguments"])
        )
    named = {"name": message["name"]} if message.get("name") else {}
    return {"role": role, "parts": parts, **named}


def _content_parts(text: str, *, with_markdown: bool) -> Iterator[_Json]:
    if with_markdown:
        text = markers.from_markdown(text, needs_scheme=True)
    segments, urls = markers.split(text)
    for segment, url in zip(segments, [*urls, None], strict=True):
        if segment:
            yield {"type": "text", "content": segment}
        if url is not None:
            yield _media(*markers.source_of(url)[:2])


def _media(url: str, modality: str) -> _Json:
    if web := _WEB_URL.match(url):
        return {"type": "uri", "modality": modality, "uri": web[1] + web[2]}
    data = _DATA_URL.match(url)
    return {"type": "blob", "modality": modality, "mime_type": data and data[1], "content": ""}


def _tool_call(call_id: str, name: str, arguments: str | _Json) -> _Json:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": _as_json(arguments)}


def _tool(function: _Json, chat: Chat) -> _Json:
    tool = {"type": "custom", "name": function["name"], "description": function.get("description")}
    if function["name"] in chat.custom_tools:
        return tool
    return tool | {"type": "function", "parameters": _as_json(function.get("parameters", {}))}


def _as_json(value: str | _Json) -> msgspec.Raw | str:
    """Text that is no JSON stays text: a history may hold a call that the model got wrong."""
    if not isinstance(value, str):
        return msgspec.Raw(msgspec.json.encode(value))
    try:
        return msgspec.json.decode(value, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return value
