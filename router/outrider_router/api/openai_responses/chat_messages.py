"""Turns a conversation's items into the messages of a chat."""

from typing import Any

from outrider_router.api.openai_responses.encrypted_content import reasoning_text
from outrider_router.api.openai_responses.request.input_items import Item
from outrider_router.api.openai_responses.toolset import flat_name
from outrider_router.api.tools.custom_input import as_arguments
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.media.markers import mark_url


def to_messages(instructions: str | None, items: list[Item]) -> list[Message]:
    """The reasoning, text and calls of one response are separate items, and one message."""
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    call_names: dict[str, str] = {}
    for item in items:
        match item["type"]:
            case "message" if item["role"] != "assistant":
                messages.append({"role": item["role"], "content": _text(item["content"])})
            case "message":
                _assistant_turn(messages)["content"] += _text(item["content"])
            case "reasoning" if text := reasoning_text(item):
                turn = _assistant_turn(messages)
                earlier = turn.get("reasoning_content")
                turn["reasoning_content"] = f"{earlier}\n\n{text}" if earlier else text
            case "function_call" | "custom_tool_call":
                call = _call(item)
                call_names[call["id"]] = call["function"]["name"]
                _assistant_turn(messages, for_call=True).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                call_id = _answered_call(item, call_names)
                text = _text(item["output"])
                messages.append({"role": "tool", "content": text, "tool_call_id": call_id})
    if not messages:
        raise InvalidRequestError("input: there is no message to answer")
    return messages


def without_earlier_reasoning(messages: list[Message]) -> list[Message]:
    """Keeps only the reasoning that has followed the last user message."""
    last = max((i for i, one in enumerate(messages) if one["role"] == "user"), default=0)
    earlier = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages[:last]]
    return earlier + messages[last:]


def _assistant_turn(messages: list[Message], *, for_call: bool = False) -> Message:
    """The message that the next item belongs to. Text with no call after it has ended its turn."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (
        last["content"] and not for_call and "tool_calls" not in last
    ):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _call(item: Item) -> dict[str, Any]:
    arguments = item["arguments"] if "arguments" in item else as_arguments(item["input"])
    name = flat_name(item.get("namespace"), item["name"])
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}}


def _answered_call(output: Item, call_names: dict[str, str]) -> str:
    """An output that has no `call_id` answers the last call of the tool that it names."""
    if (call_id := output.get("call_id")) is None:
        name = flat_name(output.get("namespace"), output.get("name", ""))
        call_id = next((key for key in reversed(call_names) if call_names[key] == name), None)
        if call_id is None:
            raise InvalidRequestError("input: a call's output needs the call_id of its call")
    if call_id not in call_names:
        raise InvalidRequestError(
            f"input: no tool call found for the output with call_id {call_id[:256]}; send the "
            "call before it, or give previous_response_id"
        )
    return str(call_id)


def _text(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] if "text" in part else _media(part) for part in content)


def _media(part: dict[str, Any]) -> str:
    for modality in ("video", "audio"):
        if (url := part.get(f"{modality}_url")) is not None:
            return mark_url(url, modality=modality)
    return mark_url(part["image_url"], low_detail=part["detail"] == "low")
