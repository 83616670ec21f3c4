"""Pairs the tool results of a conversation with their calls."""

from itertools import groupby

from outrider_router.inputs.chat.content import Message
from outrider_router.inputs.media import markers


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Every call and result gets an id. A result with none answers the first open call."""
    linked = []
    open_calls: dict[str, str] = {}  # the names, by id
    for index, given in enumerate(messages):
        message = dict(given)
        if calls := message.get("tool_calls"):
            calls = [c | {"id": c.get("id") or f"c{index:05}{i:03}"} for i, c in enumerate(calls)]
            message["tool_calls"] = calls
            open_calls = {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool":
            if not message.get("tool_call_id"):
                fits = (i for i, name in open_calls.items() if message.get("name") in (None, name))
                message["tool_call_id"] = next(fits, f"r{index:08}")
            open_calls.pop(message["tool_call_id"], None)
        linked.append(message)
    return linked


def answered_calls(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """For a result's index: that of the message with its call, and the call's place in it."""
    places: dict[str, list[tuple[int, int]]] = {}
    answered = {}
    for index, message in enumerate(messages):
        own: dict[str, list[tuple[int, int]]] = {}
        for position, call in enumerate(message.get("tool_calls", ())):
            own.setdefault(call["id"], []).append((index, position))
        places |= own  # some clients use an id again, even in one message
        if message["role"] == "tool" and (found := places.get(message["tool_call_id"])):
            answered[index] = found.pop(0) if len(found) > 1 else found[0]
    return answered


def results_after_calls(messages: list[Message]) -> list[Message]:
    """Each result moves up to the message with its call, in the order of the calls."""
    answered = answered_calls(messages)
    order = sorted(range(len(messages)), key=lambda index: answered.get(index, (index, -1)))
    return [messages[index] for index in order]


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """Only neighbours change places."""
    answered = answered_calls(messages)
    runs = (run for _, run in groupby(range(len(messages)), key=answered.__contains__))
    return [messages[i] for run in runs for i in sorted(run, key=lambda i: answered.get(i, ()))]


def has_images(message: Message) -> bool:
    return message["role"] == "tool" and bool(markers.split(message["content"])[1])


def images_after_results(messages: list[Message]) -> list[Message]:
    """The results' images move to a user message that follows them."""
    moved: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        urls: list[str] = []
        for message in run:
            segments, own = markers.split(message["content"])
            moved.append(
                message | {"content": markers.join(segments, list(map(markers.label_of, own)))}
                if are_results
                else message
            )
            urls += own
        if are_results and urls:
            moved.append({"role": "user", "content": "".join(map(markers.mark, urls))})
    return moved
