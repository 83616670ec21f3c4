"""The parser of a chat's output: the reasoning parser, and the tool parser after it."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider_router.outputs.reasoning_parser import ReasoningParser
from outrider_router.outputs.tool_parser import ToolCallDelta, ToolParser


class ChatParser(NamedTuple):
    """Splits one choice's text into reasoning, content and tool calls, as it arrives."""

    reasoning: ReasoningParser
    tools: ToolParser | None
    call_id_length: int | None = None  # if the chat template accepts no other

    def feed(self, delta: str, *, last: bool) -> tuple[str, Sequence[str | ToolCallDelta]]:
        """The new reasoning, and the new content and tool calls in their order."""
        reasoning, text = self.reasoning.feed(delta, last=last)
        return reasoning, self.tools.feed(text, last=last) if self.tools else (text,)
