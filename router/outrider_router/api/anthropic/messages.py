"""A request's messages, and their translation to the form that chat templates read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider_router.api.anthropic.blocks import (
    AssistantBlock,
    SystemBlock,
    TextBlock,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
    joined,
    or_string,
)
from outrider_router.api.bodies import Body

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# Claude Code's first line, for Anthropic's billing. It differs in each request, so with it in the
# prompt nothing after it would ever be found in the prefix cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class UserMessage(Body):
    """The user's turn, or the results of calls."""

    role: Literal["user"]
    content: Annotated[list[UserBlock], or_string(UserBlock)]


class AssistantMessage(Body):
    """An earlier answer. If it is the last message, the model continues it."""

    role: Literal["assistant"]
    content: Annotated[list[AssistantBlock], or_string(AssistantBlock)]


class EffortConfig(Body):
    """How long the model should think."""

    effort: Effort | None = None


class SystemMessage(Body):
    """Instructions in the middle of a conversation."""

    role: Literal["system"]
    content: Annotated[list[SystemBlock], or_string(SystemBlock)] = []  # noqa: RUF012
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig = EffortConfig()


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]


def for_template(system: Sequence[TextBlock], messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Neighbours of one role are one turn. A system message stays where it is."""
    rendered = list(_system(system))
    call_order: dict[str, int] = {}
    for role, run in groupby(_not_cleared(messages), lambda message: message.role):
        blocks: list[Any] = [block for message in run for block in message.content]
        if role == "system":
            rendered += _system(blocks)
        elif role == "user":
            rendered += _user(blocks, call_order)
        else:
            rendered.append(_assistant(blocks))
            call_order = {b.id: i for i, b in enumerate(blocks) if isinstance(b, ToolUseBlock)}
    return rendered


def clear_thinking(rendered: list[dict[str, Any]], kept_turns: int) -> None:
    """Removes the reasoning of all but the last turns that have any. A turn spans its calls."""
    turns_seen, is_counted = 0, False
    for message in reversed(rendered):
        if message["role"] == "user":
            is_counted = False
        elif "reasoning_content" in message:
            turns_seen, is_counted = turns_seen + (not is_counted), True
            if turns_seen > kept_turns:
                del message["reasoning_content"]


def _not_cleared(messages: Sequence[Message]) -> Iterator[Message]:
    last_user = max((i for i, one in enumerate(messages) if one.role == "user"), default=0)
    for index, one in enumerate(messages):
        if not isinstance(one, SystemMessage) or one.clear_at == "never" or index >= last_user:
            yield one


def system_text(blocks: Iterable[SystemBlock]) -> str:
    texts = (_ATTRIBUTION.sub("", block.text) for block in blocks if isinstance(block, TextBlock))
    return "\n\n".join(filter(None, texts))


def _system(blocks: Iterable[SystemBlock]) -> Iterator[dict[str, Any]]:
    if text := system_text(blocks):
        yield {"role": "system", "content": text}


def _user(blocks: list[UserBlock], call_order: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Results come first, in the order of their calls: most templates write no ids."""
    results = [block for block in blocks if isinstance(block, ToolResultBlock)]
    for result in sorted(results, key=lambda one: call_order.get(one.tool_use_id, 0)):
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.to_text()}
    text = joined([block for block in blocks if not isinstance(block, ToolResultBlock)])
    if text or not results:
        yield {"role": "user", "content": text}


def _assistant(blocks: list[AssistantBlock]) -> dict[str, Any]:
    """Templates test for keys, so only those that say something are there."""
    text = "".join(block.text for block in blocks if isinstance(block, TextBlock))
    fields = {
        "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, ThinkingBlock)),
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, ToolUseBlock)
        ],
    }
    return {"role": "assistant", "content": text} | {k: v for k, v in fields.items() if v}
