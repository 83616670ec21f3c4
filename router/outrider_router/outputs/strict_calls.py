"""What keeps the calls of `strict` tools right, beside the grammar."""

from collections.abc import Collection, Mapping
from typing import Any

from outrider_router.errors import GenerationError
from outrider_router.outputs.json_validation import find_mismatch
from outrider_router.outputs.reasoning_parser import ReasoningParser
from outrider_router.outputs.tool_formats import ToolFormat
from outrider_router.outputs.tool_parser import ToolCallDelta, ToolParser


class FirstCallFinder:
    """Tells the text before the first call, where stop strings count, from the rest."""

    def __init__(self, thinking: ReasoningParser, parser: ToolParser) -> None:
        self._thinking = thinking
        self._parser = parser
        self._held = ""

    def __call__(self, piece: str, last: bool) -> tuple[str, str]:
        """New text that is surely before any call and, once a call has begun, that call so far."""
        text = self._held + piece
        self._parser.feed(self._thinking.feed(piece, last=last)[1], last=last)
        if self._parser.call_count:
            return "", text
        undecided = (self._parser.undecided + self._thinking.undecided).lstrip()
        before = len(text) if last else len(text) - len(undecided)
        self._held = text[before:]
        return text[:before], ""


class ValidatingToolParser(ToolParser):
    """For calls that no grammar has held to their schemas. Such a call is given out only whole."""

    def __init__(
        self,
        form: ToolFormat,
        names: Collection[str],
        strict: Mapping[str, Mapping[str, Any]],
        *,
        parallel: bool,
    ) -> None:
        super().__init__(form, names, parallel=parallel)
        self._strict = strict  # the schema of each strict tool
        self._held: list[ToolCallDelta] = []

    def feed(self, piece: str, *, last: bool) -> list[str | ToolCallDelta]:
        """Raises `GenerationError` for a call that does not fit. One cut off is left out."""
        out: list[str | ToolCallDelta] = []
        for item in super().feed(piece, last=last):
            if self._held and (isinstance(item, str) or item.name is not None):
                out.append(self._validated())
            if isinstance(item, ToolCallDelta) and (self._held or item.name in self._strict):
                self._held.append(item)
            else:
                out.append(item)
        if self._held and self.calls_are_whole:
            out.append(self._validated())
        return out

    def _validated(self) -> ToolCallDelta:
        pieces, self._held = self._held, []
        name, arguments = pieces[0].name or "", "".join(piece.arguments for piece in pieces)
        if mismatch := find_mismatch(arguments, self._strict[name]):
            raise GenerationError(
                f"the model's call of {name} does not fit its strict schema ({mismatch}), "
                "and no grammar could prevent that"
            )
        return ToolCallDelta(pieces[0].index, name, arguments)
