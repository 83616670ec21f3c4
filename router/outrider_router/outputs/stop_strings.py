"""Finds stop strings in a streaming text."""

from collections.abc import Iterable, Sequence

from outrider_router.outputs.chat_events import ChatEvent, Text


class StopStringChecker:
    """Ends a text where a stop string is first complete, however it was split into deltas."""

    def __init__(self, stops: Sequence[str], *, keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # the longest end of the text so far that may start a stop string

    def feed(self, delta: str, *, last: bool) -> tuple[str, bool]:
        """The text that is now safe to show, and whether a stop string has ended it."""
        text = self._tail + delta
        shown = len(self._tail) if self._keep_stop else 0
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched = text[start:end]
            return text[shown : end if self._keep_stop else start], True
        tail_start = min((partial_match_start(text, s) for s in self._stops), default=len(text))
        self._tail = text[tail_start:]
        return text[shown : None if self._keep_stop or last else tail_start], False

    def filter_events(self, events: Iterable[ChatEvent], *, last: bool) -> Sequence[ChatEvent]:
        """As `feed`, for a chat: only its answer is searched, and not its reasoning or calls."""
        kept: list[ChatEvent] = []
        for event in events:
            if isinstance(event, Text):
                text, stopped = self.feed(event.text, last=False)
                if text:
                    kept.append(Text(text))
                if stopped:
                    return tuple(kept)
            else:
                kept += (*self._flush(), event)
        return (*kept, *self._flush()) if last else tuple(kept)

    def _flush(self) -> Sequence[Text]:
        tail, self._tail = self._tail, ""
        return (Text(tail),) if tail and not self._keep_stop else ()


def partial_match_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` starts with begins."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
