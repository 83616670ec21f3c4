"""Merges, splits and moves messages to where a chat template takes them.

Each step changes only what `takes` rules out, and keeps text at its place in the conversation, so
that the next turn's prompt extends this one.
"""

from collections.abc import Callable

from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.chat.conversation.tool_results import answered_calls

Takes = Callable[[str], bool]  # as `TemplateProbe.takes`

_EMPTY = "(empty)"
_BEFORE = {"user": "user", "assistant": "user assistant", "tool": "user call result"}
_EMPTY_SHAPES = {
    "system": "empty_system user",
    "user": "empty_user assistant user",
    "assistant": "user empty_assistant user",
    "tool": "user call empty_result",
}


def reshape(messages: list[Message], takes: Takes) -> list[Message]:
    """Results must already follow their calls. `messages` is not changed."""
    for step in (
        _stray_results_as_text,
        _place_system_messages,
        _split_parallel_calls,
        _split_text_from_calls,
        _start_with_user,
        _alternate,
        _fill_empty,
    ):
        messages = step(messages, takes)
    return messages


def result_as_text(result: Message) -> Message:
    return {"role": "user", "content": f"The function returned: {result['content']}"}


def _stray_results_as_text(messages: list[Message], takes: Takes) -> list[Message]:
    """Those whose call is not in the conversation, or is written as text."""
    answered = answered_calls(messages)
    placed: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool" and index not in answered:
            follows_assistant = bool(placed) and placed[-1]["role"] in ("assistant", "tool")
            if not (follows_assistant and takes("user assistant tool tool assistant user")):
                message = result_as_text(message)
        placed.append(message)
    return placed


def _place_system_messages(messages: list[Message], takes: Takes) -> list[Message]:
    """One that cannot stay joins the message before it, or else becomes the user's."""
    placed: list[Message] = []
    joins_next, is_leading = False, True
    for message in messages:
        role, before = message["role"], placed[-1]["role"] if placed else None
        is_leading &= role == "system"
        if role != "system":
            _append(placed, message, joins=joins_next and role == "user")
            joins_next = False
        elif before == "system":
            both = "system system user" if is_leading else "system user system system assistant"
            _append(placed, message, joins=not takes(both))
        elif takes("system user") if before is None else _takes_late_system(before, takes):
            placed.append(message)
        else:
            # A user message after a result would make many templates drop the turn's reasoning.
            _append(placed, message | {"role": "user"}, joins=before in ("user", "tool"))
            joins_next = placed[-1]["role"] == "user"
    return placed


def _takes_late_system(before: str, takes: Takes) -> bool:
    start = f"system {_BEFORE.get(before, 'user')} system"
    return takes(f"{start} user") and takes(f"{start} assistant user")


def _split_parallel_calls(messages: list[Message], takes: Takes) -> list[Message]:
    """Each call gets a message of its own, with its result after it."""
    if takes("user two_calls earlier_result result"):
        return messages
    answered = answered_calls(messages)
    placed = []  # each with its sort key
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            for position, call in enumerate(calls):
                base = {"role": "assistant", "content": ""} if position else message
                placed.append(((index, position), base | {"tool_calls": [call]}))
        else:
            placed.append((answered.get(index, (index, 0)), message))
    return [message for _, message in sorted(placed, key=lambda pair: pair[0])]


def _split_text_from_calls(messages: list[Message], takes: Takes) -> list[Message]:
    answers = (i for i, m in enumerate(messages) if _kind(m) == "assistant")
    last_answer = max(answers, default=-1)
    placed = []
    for index, message in enumerate(messages):
        if not (message.get("tool_calls") and message["content"]):
            placed.append(message)
        elif not takes("user text+call result" + " assistant user" * (index < last_answer)):
            placed.append(_without(message, "tool_calls"))
            placed.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
        elif "reasoning_content" in message and not takes("user reasoning+text+call result"):
            content = _joined(message["reasoning_content"], message["content"])
            placed.append(_without(message, "reasoning_content") | {"content": content})
        else:
            placed.append(message)
    return placed


def _start_with_user(messages: list[Message], takes: Takes) -> list[Message]:
    first = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    start = {"assistant": "assistant", "call": "call result"}
    kind = _kind(messages[first]) if first < len(messages) else ""
    if kind and kind not in start:
        return messages
    shape = f"{'system ' * bool(first)}{start.get(kind, '')}"
    if takes(shape) and takes(f"{shape} user"):
        return messages
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def _alternate(messages: list[Message], takes: Takes) -> list[Message]:
    """Neighbours that the template refuses are merged, or get an empty message between them."""
    placed: list[Message] = []
    for message in messages:
        joins, between = False, None
        match _kind(placed[-1]) if placed else None, _kind(message):
            case "user", "user":
                joins = not takes("user user assistant user user")
            case "assistant", "assistant":
                joins = not takes("user assistant assistant user")
            case "assistant", "call" if not takes("user assistant call result assistant user"):
                joins = takes("user text+call result assistant user")
                between = None if joins else "user"
            case "tool", "user" if not takes("user call result user assistant user"):
                between = "assistant"
        if between:
            placed.append({"role": between, "content": ""})
        _append(placed, message, joins=joins)
    return placed


def _fill_empty(messages: list[Message], takes: Takes) -> list[Message]:
    def is_refused(message: Message) -> bool:
        shape = _EMPTY_SHAPES.get(_kind(message))
        return not message["content"] and shape is not None and not takes(shape)

    return [m | {"content": _EMPTY} if is_refused(m) else m for m in messages]


def _kind(message: Message) -> str:
    return "call" if message.get("tool_calls") else str(message["role"])


def _append(placed: list[Message], message: Message, *, joins: bool) -> None:
    """If it `joins` the last one, that keeps its role."""
    if joins:
        last = placed.pop()
        texts = [key for key in ("content", "reasoning_content") if key in last and key in message]
        message = message | last | {key: _joined(last[key], message[key]) for key in texts}
    placed.append(message)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}
