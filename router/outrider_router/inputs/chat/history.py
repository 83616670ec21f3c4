"""OpenAI's messages, put in the shape that a model's template expects."""

import hashlib
import json
from typing import Any

from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.outputs.tool_formats import BARE_JSON, ToolFormat


def adapt_messages(messages: list[Message], template: ChatTemplate) -> list[Message]:
    roles = {"function": "tool"} | ({} if template.has_developer_role else {"developer": "system"})
    messages = [m | {"role": roles.get(m["role"], m["role"])} for m in messages]
    if template.tool_format is None:
        return _as_plain_text(messages)
    if not template.renders_tool_calls:  # as Granite 3's, which expects them in the content
        return [_calls_in_content(message, template.tool_format) for message in messages]
    return [_structured(message, template.tool_format) for message in messages]


def _structured(message: Message, tool_format: ToolFormat) -> Message:
    def call_id(given: str) -> str:
        if tool_format.nine_character_ids and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]  # or the template raises
        return given

    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = call_id(message["tool_call_id"])
    if "tool_calls" in message:
        message["tool_calls"] = [
            {
                "id": call_id(call["id"]),
                "type": "function",
                "function": {"name": call["function"]["name"], "arguments": _arguments(call)},
            }
            for call in message["tool_calls"]
        ]
    return message


def _calls_in_content(message: Message, tool_format: ToolFormat) -> Message:
    message = dict(message)
    calls = [
        tool_format.head.replace("NAME", call["function"]["name"])
        + json.dumps(_arguments(call), ensure_ascii=False)
        + tool_format.tail
        for call in message.pop("tool_calls", ())
    ]
    if calls:
        separator = "\n" if tool_format.separator is None else tool_format.separator
        rendered = tool_format.start + separator.join(calls) + tool_format.end
        message["content"] = f"{message['content']}\n{rendered}".lstrip("\n")
    return message


def _as_plain_text(messages: list[Message]) -> list[Message]:
    """For a template that knows nothing of tools, and may insist that two roles alternate."""
    plain: list[Message] = []
    after_result = False
    for given in messages:
        message = _calls_in_content(given, BARE_JSON)
        if is_result := message["role"] == "tool":
            message = {"role": "user", "content": f"The function returned: {given['content']}"}
        joins = (is_result or after_result) and message["role"] == "user"
        if joins and plain and plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{message['content']}"
        else:
            plain.append(message)
        after_result = is_result
    return plain


def _arguments(call: dict[str, Any]) -> Any:
    """Templates write them as JSON, so a string would come out quoted."""
    arguments = call["function"]["arguments"]
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments  # a call that the model once got wrong is still history
