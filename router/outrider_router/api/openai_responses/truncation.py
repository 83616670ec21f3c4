"""`truncation: "auto"`: drops a conversation's oldest turns until it fits the context."""

from collections.abc import Awaitable, Callable

from outrider_router.inputs.chat.content import Message
from outrider_router.shard_client.limits import Limits


def prompt_room(limits: Limits, max_output_tokens: int | None) -> int:
    """The output gets its bound, up to half of the context, or an eighth if it has none."""
    total = limits.max_total_tokens
    return min(limits.max_input_tokens, total - min(max_output_tokens or total // 8, total // 2))


async def truncated(
    messages: list[Message], fits: Callable[[list[Message]], Awaitable[bool]]
) -> list[Message]:
    """The most that fits, or else the least that can be left."""
    turns = _droppable_turns(messages)

    def without(count: int) -> list[Message]:
        dropped = {index for turn in turns[:count] for index in turn}
        return [message for index, message in enumerate(messages) if index not in dropped]

    if not turns or await fits(messages):
        return messages
    low, high = 1, len(turns)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits(without(middle)) else (middle + 1, high)
    return without(low)


def _droppable_turns(messages: list[Message]) -> list[list[int]]:
    """Indices, oldest first: each earlier exchange, then each step of the present tool loop.

    A call and its output go together. System and developer messages, the last user message and
    the last step stay.
    """
    question = max((i for i, one in enumerate(messages) if one["role"] == "user"), default=-1)
    turns: list[list[int]] = []
    for index, message in enumerate(messages):
        if message["role"] in ("system", "developer") or index == question:
            continue
        if not turns or message["role"] == ("user" if index < question else "assistant"):
            turns.append([])
        turns[-1].append(index)
    return turns[:-1] if turns and turns[-1][-1] > question else turns
