"""Turns what the readers find into chat events."""

import secrets
from collections.abc import Mapping
from typing import Any

from outrider_router.errors import GenerationError
from outrider_router.outputs.chat_events import (
    ChatEvent,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from outrider_router.outputs.json_validation import find_mismatch

_BEFORE_QUOTED = (" ", "`", '"', "'")


class EventWriter:
    """Trims the white space around sections, names calls, and keeps back those it must."""

    def __init__(
        self,
        strict: Mapping[str, Mapping[str, Any]],
        *,
        parallel_calls: bool,
        nine_character_ids: bool,
    ) -> None:
        self.events: list[ChatEvent] = []
        self.arguments: list[str] = []  # the open call's, since its last event
        self.is_streaming_call = False
        self.whole_calls = 0
        self.is_muted = False  # calls are only being tried
        self._strict = strict
        self._parallel_calls = parallel_calls
        self._nine_character_ids = nine_character_ids
        self._to_validate: ToolCallStart | None = None
        self._kind: type[Text] | type[Reasoning] = Text
        self._trims_start = False
        self._space: list[str] = []  # held back, since it goes if the section ends here
        self._last_text = ""  # of this section
        # For each kind that has had text, the white space that followed it. It is written if that
        # kind goes on, since clients join the pieces.
        self._gaps: dict[type[Text] | type[Reasoning], str] = {}

    @property
    def is_quoting(self) -> bool:
        """Whether a marker that comes now is a word of the text: after a space or a quote."""
        before = self._space[-1] if self._space else self._last_text
        return bool(self._last_text) and before.endswith(_BEFORE_QUOTED)

    def begin_section(self, kind: type[Text] | type[Reasoning], *, trim: bool = True) -> None:
        if self._last_text:
            self._gaps[self._kind] = "".join(self._space)
        self._kind, self._trims_start, self._last_text = kind, trim, ""
        self._space.clear()

    def write(self, text: str) -> None:
        """Text whose end is never trimmed."""
        if self._trims_start:
            text = self._trim_start(text)
        elif self._space:
            text = "".join(self._space) + text
            self._space.clear()
        if text:
            self.events.append(self._kind(text))
            self._last_text = text

    def _trim_start(self, text: str) -> str:
        """The blank lines after a marker go, and the first line keeps its indentation."""
        if not (words := text.lstrip()):
            self._space.append(text)
            return ""
        space = "".join(self._space) + text[: -len(words)]
        self._space.clear()
        self._trims_start = False
        _, line_break, indentation = space.rpartition("\n")
        if (gap := self._gaps.get(self._kind)) is None:
            return indentation + words if line_break else words
        return (space if line_break or not gap else gap) + words

    def write_trimmed(self, text: str) -> None:
        """Text that may be the last of its section."""
        if words := text.rstrip():
            self.write(words)
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def begin_call(self, name: str, *, is_constrained: bool) -> None:
        """A strict tool's call is sent only once it is known to fit, unless a grammar holds it."""
        if self.is_muted or (self.whole_calls and not self._parallel_calls):
            return
        digits = secrets.token_hex(12)
        start = ToolCallStart(digits[:9] if self._nine_character_ids else f"call_{digits}", name)
        if name in self._strict and not is_constrained:
            self._to_validate = start
        else:
            self.events.append(start)
            self.is_streaming_call = True

    def flush_arguments(self) -> None:
        if text := "".join(self.arguments):
            self.events.append(ToolCallArguments(text))
        self.arguments.clear()

    def end_call(self, *, is_whole: bool) -> None:
        """Raises `GenerationError` for a strict tool's call that does not fit."""
        start, self._to_validate = self._to_validate, None
        if start and is_whole:
            if mismatch := find_mismatch("".join(self.arguments), self._strict[start.name]):
                raise GenerationError(
                    f"the model's call of {start.name} does not fit its strict schema "
                    f"({mismatch}), and no grammar could prevent that"
                )
            self.events.append(start)
            self.is_streaming_call = True
        if self.is_streaming_call:
            self.flush_arguments()
            self.events.append(ToolCallEnd(is_whole))
            self.whole_calls += is_whole
        self.is_streaming_call = False
        self.arguments.clear()
