"""Keeps the calls of `strict` tools valid where the grammar alone cannot."""

from collections.abc import Collection, Mapping
from typing import Any

from outrider_router.errors import GenerationError
from outrider_router.outputs.json_validation import find_mismatch
from outrider_router.outputs.reasoning_parser import ReasoningParser
from outrider_router.outputs.tool_formats import ToolFormat
from outrider_router.outputs.tool_parser import ToolCallDelta, ToolParser


class FirstCallFinder:
    """Splits the output at its first tool call, since stop strings apply only before it."""

    def __init__(self, reasoning: ReasoningParser, parser: ToolParser) -> None:
        self._reasoning = reasoning
        self._parser = parser
        self._pending = ""

    def __call__(self, delta: str, last: bool) -> tuple[str, str]:
        """New text that is surely before any call and, once a call has begun, that call so far."""
        text = self._pending + delta
        self._parser.feed(self._reasoning.feed(delta, last=last)[1], last=last)
        if self._parser.call_count:
            return "", text
        undecided = (self._parser.undecided + self._reasoning.undecided).lstrip()
        before = len(text) if last else len(text) - len(undecided)
        self._pending = text[before:]
        return text[:before], ""


class ValidatingToolParser(ToolParser):
    """Validates strict calls that no grammar has constrained, and emits each only when whole."""

    def __init__(
        self,
        tool_format: ToolFormat,
        names: Collection[str],
        strict: Mapping[str, Mapping[str, Any]],
        *,
        parallel: bool,
    ) -> None:
        super().__init__(tool_format, names, parallel=parallel)
        self._strict = strict  # the schema of each strict tool
        self._pending: list[ToolCallDelta] = []

    def feed(self, delta: str, *, last: bool) -> list[str | ToolCallDelta]:
        """Raises `GenerationError` for a call that does not fit. One cut off is left out."""
        out: list[str | ToolCallDelta] = []
        for item in super().feed(delta, last=last):
            if self._pending and (isinstance(item, str) or item.name is not None):
                out.append(self._validated())
            if isinstance(item, ToolCallDelta) and (self._pending or item.name in self._strict):
                self._pending.append(item)
            else:
                out.append(item)
        if self._pending and self.calls_are_whole:
            out.append(self._validated())
        return out

    def _validated(self) -> ToolCallDelta:
        deltas, self._pending = self._pending, []
        name, arguments = deltas[0].name or "", "".join(delta.arguments for delta in deltas)
        if mismatch := find_mismatch(arguments, self._strict[name]):
            raise GenerationError(
                f"the model's call of {name} does not fit its strict schema ({mismatch}), "
                "and no grammar could prevent that"
            )
        return ToolCallDelta(deltas[0].index, name, arguments)
