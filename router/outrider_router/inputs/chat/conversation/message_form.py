"""Writes each message's calls, results and reasoning under the keys and types a template reads."""

import hashlib
import json
from itertools import count
from typing import Any, Literal, NamedTuple

from outrider_router.inputs.chat.content import Message
from outrider_router.outputs.formats.description import REASONING_KEYS


class MessageForm(NamedTuple):
    """How a template wants a message's fields. The defaults suit most templates."""

    text_arguments: bool = False  # JSON text, not an object
    named_results: bool = False  # a result needs its function's name
    short_ids: bool = False  # nine letters and digits
    id_pattern: str | None = None  # with the function's NAME, and the call's INDEX in the chat
    raw_arguments: bool = False  # it can write arguments that are not a JSON object
    reasoning: Literal["keys", "part", "tags", "tags_beside_calls"] = "keys"

    def apply(self, messages: list[Message]) -> list[Message]:
        """Copies, one for each message."""
        latest: dict[str, dict[str, Any]] = {}  # the written calls, by their given ids
        numbers = count()
        last_user = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
        written = [dict(message) for message in messages]
        for index, message in enumerate(written):
            if reasoning := message.pop("reasoning_content", None):
                message |= self._reasoning(reasoning, message, index > last_user)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._call(call, next(numbers)) for call in calls]
                latest.update(zip((c["id"] for c in calls), message["tool_calls"], strict=True))
            if (answered := message.get("tool_call_id")) is not None:
                call = latest.get(answered)
                message["tool_call_id"] = call["id"] if call else self._id(answered)
                if call and self.named_results:
                    message.setdefault("name", call["function"]["name"])
        return written

    def _reasoning(self, reasoning: str, message: Message, is_current_turn: bool) -> dict[str, Any]:
        if self.reasoning == "part":
            return {"leading_parts": [{"type": "thinking", "thinking": reasoning}]}
        beside_calls = self.reasoning == "tags_beside_calls" and "tool_calls" in message
        if is_current_turn and (self.reasoning == "tags" or beside_calls):
            return {"content": f"<think>{reasoning}</think>{message['content']}"}
        return dict.fromkeys(REASONING_KEYS, reasoning)

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        name, given = call["function"]["name"], call["function"]["arguments"]
        arguments: Any = parse_arguments(given)
        if arguments is None:  # a call that the model once got wrong is still history
            arguments = given if self.raw_arguments else {"arguments": given}
        elif self.text_arguments and isinstance(given, str) and given.strip():
            arguments = given
        if self.text_arguments and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call_id = self._id(call["id"])
        if self.id_pattern:
            call_id = self.id_pattern.replace("INDEX", str(number)).replace("NAME", name)
        function = {"name": name, "arguments": arguments}
        return {"id": call_id, "type": "function", "function": function}

    def _id(self, given: str) -> str:
        if self.short_ids and not (len(given) == 9 and given.isalnum()):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given


def parse_arguments(arguments: str | dict[str, Any]) -> dict[str, Any] | None:
    """None if they are not a JSON object. No text is an empty one."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
