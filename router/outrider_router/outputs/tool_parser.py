"""The tool parser: finds tool calls in a streaming output. Anything else stays content."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from outrider_router.outputs.reasoning_parser import take_until
from outrider_router.outputs.tool_formats import ToolFormat

_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_PLAIN_HEAD = re.compile(r"([^\s\[{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")
_BEFORE_A_CALL = re.compile(r"\s*\[?\s*")
_BETWEEN_CALLS = " \t\r\n,;]"
_MAX_HEAD_CHARS = 256


@dataclass(frozen=True)
class ToolCallDelta:
    """The next part of one tool call."""

    index: int
    name: str | None  # only in a call's first delta
    arguments: str


class _BraceScanner:
    """Follows JSON up to the brace that closes the outermost object."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._in_string = self._escaped = False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


class ToolParser:
    """Splits one output into content and tool calls, for any `ToolFormat`.

    It is a state machine. Each state consumes what it can of `_text`, and returns the next state,
    or None to wait for more.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str], *, parallel: bool) -> None:
        self.call_count = 0
        self._format = tool_format
        self._names = names
        self._parallel = parallel
        self._text = ""
        self._last = False
        self._out: list[str | ToolCallDelta] = []
        self._opening = ""  # consumed, and given back as text if no call follows
        self._braces = _BraceScanner()
        self._scanned = 0
        self._dropping = False
        self._state: _State = self._content if tool_format.start_token else self._call

    @property
    def calls_are_whole(self) -> bool:
        """There are calls, and none is cut off in its arguments."""
        return self.call_count > 0 and self._state != self._arguments

    @property
    def undecided(self) -> str:
        """Before the first call: the end of the text, which may yet turn out to start one."""
        return (self._opening if self._state == self._call else "") + self._text

    def feed(self, delta: str, *, last: bool) -> list[str | ToolCallDelta]:
        self._text += delta
        self._last = last
        while following := self._state():
            self._state = following
        out, self._out = self._out, []
        return [item for item in out if item]

    def _content(self) -> "_State | None":
        if self._format.start_token is None:
            self._out.append(self._take(len(self._text)))
            return None
        content, self._text, found = take_until(
            self._text, self._format.start_token, last=self._last
        )
        self._out.append(content)
        if not found:
            return None
        space, start_token, self._text = self._text.partition(self._format.start_token)
        return self._expect_call(space + start_token)

    def _expect_call(self, opening: str) -> "_State":
        self._opening, self._braces, self._scanned = opening, _BraceScanner(), 0
        return self._call

    def _call(self) -> "_State | None":
        start = _BEFORE_A_CALL.match(self._text).end()  # type: ignore[union-attr]
        pattern = _JSON_HEAD if self._format.name_in_json else _PLAIN_HEAD
        if head := pattern.match(self._text, start):
            if not self._begin(head[1]):
                return self._give_up()
            self._take(head.end())
            self._braces = _BraceScanner()
            return self._arguments
        if self._format.name_in_json and self._text[start:].startswith("{"):
            return self._buffered_call(start)
        undecided = len(self._text) - start < (1 if self._format.name_in_json else _MAX_HEAD_CHARS)
        return None if undecided and not self._last else self._give_up()

    def _buffered_call(self, start: int) -> "_State | None":
        """Its keys may be in another order, so it is read only when it is whole."""
        unseen = max(start, self._scanned)
        end = self._braces.end_in(self._text[unseen:])
        self._scanned = len(self._text)
        # With no opener this may be any JSON output, which should not wait to be streamed.
        if (
            self._format.start_token is None
            and unseen + (end or len(self._text) - unseen) > _MAX_HEAD_CHARS
        ):
            return self._give_up()
        if end is None:
            return self._give_up() if self._last else None
        try:
            call = json.loads(self._text[start : unseen + end])
        except (ValueError, RecursionError):
            return self._give_up()
        if not isinstance(call.get("name"), str) or not self._begin(call["name"]):
            return self._give_up()
        arguments = call.get("arguments", call.get("parameters")) or {}
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        self._emit(None, text)
        self._take(unseen + end)
        return self._between

    def _arguments(self) -> "_State | None":
        end = self._braces.end_in(self._text)
        if arguments := self._take(end or len(self._text)):
            self._emit(None, arguments)
        if end is None:
            return None
        return self._tail if self._format.name_in_json else self._between

    def _tail(self) -> "_State | None":
        """Up to the call's own closing brace, or to the end token if the model has left it out."""
        end = _BraceScanner(depth=1).end_in(self._text[:_MAX_HEAD_CHARS])
        closer_at = self._text.find(self._format.end_token) if self._format.end_token else -1
        if closer_at >= 0 and (end is None or closer_at < end):
            end = closer_at
        if end is None and len(self._text) < _MAX_HEAD_CHARS and not self._last:
            return None
        self._take(end or 0)
        return self._between

    def _between(self) -> "_State | None":
        self._text = self._text.lstrip(_BETWEEN_CALLS)
        end_token = self._format.end_token or ""
        if end_token and self._text.startswith(end_token):
            self._take(len(end_token))
            return self._between
        if end_token.startswith(self._text):
            return None
        return self._expect_call("") if self._text.startswith("{") else self._content

    def _begin(self, name: str) -> bool:
        if not self._opening and name not in self._names:  # unannounced, it may be any JSON
            return False
        self._dropping = self.call_count > 0 and not self._parallel
        self.call_count += not self._dropping
        self._emit(name, "")
        return True

    def _emit(self, name: str | None, arguments: str) -> None:
        if not self._dropping:
            self._out.append(ToolCallDelta(self.call_count - 1, name, arguments))

    def _give_up(self) -> "_State":
        self._out.append(self._opening)
        return self._content

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken


_State = Callable[[], "_State | None"]
