"""Parts a model's thinking from its answer, as the text arrives."""

from outrider_router.outputs.stop_strings import open_match

THINK_START, THINK_END = "<think>", "</think>"


def take_until(text: str, marker: str, *, last: bool) -> tuple[str, str, bool]:
    """The text that is surely before `marker`, the rest, and whether the marker is in the rest.

    Whitespace before the marker belongs to the rest.
    """
    before, found, _ = text.partition(marker)
    if found:
        before = before.rstrip()
    elif not last:
        before = text[: open_match(text, marker)].rstrip()
    return before, text[len(before) :], bool(found)


class ReasoningParser:
    def __init__(self, *, opened: bool) -> None:
        """`opened`: the prompt has already begun the thinking."""
        self._thinking: bool | None = True if opened else None  # None until the start shows it
        self._trimming = opened
        self._held = ""

    @property
    def undecided(self) -> str:
        """The end of the text, which may yet turn out to be a marker."""
        return self._held

    def feed(self, piece: str, *, last: bool) -> tuple[str, str]:
        """The new thinking, and the new answer."""
        text, self._held, thought = self._held + piece, "", ""
        if self._thinking is None:
            start = text.lstrip()
            if len(start) < len(THINK_START) and THINK_START.startswith(start) and not last:
                self._held = text
                return "", ""
            self._thinking = self._trimming = start.startswith(THINK_START)
            text = start.removeprefix(THINK_START) if self._thinking else text
        if self._thinking:
            thought, text, closed = take_until(text, THINK_END, last=last)
            thought = self._trimmed(thought)
            if not closed:
                self._held = text
                return thought, ""
            text = text.partition(THINK_END)[2]
            self._thinking, self._trimming = False, True
        return thought, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trimming:
            text = text.lstrip()
            self._trimming = not text
        return text
