"""The reasoning parser: separates a model's `<think>` block from its content, as text streams."""

from outrider_router.outputs.stop_strings import partial_match_start

THINK_START, THINK_END = "<think>", "</think>"


def take_until(text: str, marker: str, *, last: bool) -> tuple[str, str, bool]:
    """The text that is surely before `marker`, the rest, and whether the marker is in the rest.

    Whitespace before the marker belongs to the rest.
    """
    before, found, _ = text.partition(marker)
    if found:
        before = before.rstrip()
    elif not last:
        before = text[: partial_match_start(text, marker)].rstrip()
    return before, text[len(before) :], bool(found)


class ReasoningParser:
    """Splits one output into `reasoning_content` and content."""

    def __init__(self, *, starts_in_reasoning: bool) -> None:
        """`starts_in_reasoning`: the prompt has already opened the block."""
        self._in_reasoning: bool | None = starts_in_reasoning or None  # None: not yet known
        self._trimming = starts_in_reasoning
        self._pending = ""

    @property
    def in_reasoning(self) -> bool:
        return bool(self._in_reasoning)

    @property
    def undecided(self) -> str:
        """The end of the text, which may yet turn out to be a marker."""
        return self._pending

    def feed(self, delta: str, *, last: bool) -> tuple[str, str]:
        """The new reasoning, and the new content."""
        text, self._pending, reasoning = self._pending + delta, "", ""
        if self._in_reasoning is None:
            start = text.lstrip()
            if len(start) < len(THINK_START) and THINK_START.startswith(start) and not last:
                self._pending = text
                return "", ""
            self._in_reasoning = self._trimming = start.startswith(THINK_START)
            text = start.removeprefix(THINK_START) if self._in_reasoning else text
        if self._in_reasoning:
            reasoning, text, closed = take_until(text, THINK_END, last=last)
            reasoning = self._trimmed(reasoning)
            if not closed:
                self._pending = text
                return reasoning, ""
            text = text.partition(THINK_END)[2]
            self._in_reasoning, self._trimming = False, True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return text
