"""Made-up assistant turns, as a chat template writes them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from outrider_router.errors import TemplateError
from outrider_router.inputs.chat.content import Message
from outrider_router.outputs.formats.description import REASONING_KEYS

Call = tuple[str, Mapping[str, Any]]  # a function's name, and its arguments

_QUESTION = "What should I pack?"
_ANSWER = "Pack a raincoat."
REASONING = "It depends on the forecast."
CALLS: Sequence[Call] = (
    ("look_up_forecast", {"city": "New York", "days": 3}),
    ("look_up_tides", {"city": "Oslo"}),
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city"],
}
FUNCTIONS = {
    name: {"name": name, "description": "Looks it up.", "parameters": _PARAMETERS}
    for name, _ in CALLS
}
_THINKING_ON = {"enable_thinking": True, "thinking": True}
# Kimi's template writes the id in place of the name, and Mistral's takes only nine characters.
_CALL_IDS = ("functions.{name}:{index}", "call0000{index}")
_MARKER_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\S")


class Sample(NamedTuple):
    """One turn, split where the model would have begun to write it."""

    prompt: str  # its end only
    output: str  # without what ends the turn
    calls: Sequence[Call] = ()


class TemplateSamples:
    """Renders each sample once, when it is first asked for. None if the template cannot."""

    def __init__(self, render: Callable[..., str], end_tokens: Sequence[str]) -> None:
        """`render` is `ChatTemplate.render`. Any of `end_tokens` may end a turn."""
        self._render = render
        self._end_tokens = end_tokens

    @cached_property
    def prompt(self) -> str:
        """For a question, with tools and with thinking on."""
        return self._text([], add_generation_prompt=True)

    @property
    def lists_tools(self) -> bool:
        return all(name in self.prompt for name in FUNCTIONS)

    @cached_property
    def _after_answer(self) -> str:
        return self._text([{"role": "assistant", "content": _ANSWER}]).partition(_ANSWER)[2].strip()

    @cached_property
    def with_calls(self) -> Sample | None:
        """Two calls, or one if the template refuses or drops the second."""
        return self._with_calls({})

    @cached_property
    def with_reasoning(self) -> Sample | None:
        """Before an answer, or before calls if the template keeps it only there."""
        reasoning = dict.fromkeys(REASONING_KEYS, REASONING)
        sample: Sample | None = self._sample({"content": _ANSWER, **reasoning})
        if sample and REASONING not in sample.output:
            sample = self.with_calls and self._with_calls(reasoning)
        return sample if sample and REASONING in sample.output else None

    def _with_calls(self, more: Message) -> Sample | None:
        for calls, as_text, call_id in product((CALLS, CALLS[:1]), (False, True), _CALL_IDS):
            tool_calls = [
                {
                    "id": call_id.format(name=name, index=index),
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(a) if as_text else a},
                }
                for index, (name, a) in enumerate(calls)
            ]
            sample = self._sample({"content": "", "tool_calls": tool_calls, **more})
            is_whole = all(arguments["city"] in sample.output for _, arguments in calls)
            # A template that expects text may print a dict as Python does.
            if is_whole and repr(calls[0][1]) not in sample.output:
                return sample._replace(calls=calls)
        return None

    def _sample(self, message: Message) -> Sample:
        turn = self._text([{"role": "assistant", **message}]).rpartition(_QUESTION)[2]
        prompt = self.prompt.rpartition(_QUESTION)[2]
        shared = _shared_start(turn, prompt)
        output = turn.removeprefix(shared).rstrip().removesuffix(self._after_answer)
        for token in self._end_tokens:
            output = output.partition(token)[0]
        return Sample(shared, output)

    def _text(self, turns: list[Message], **options: bool) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        tools = [{"type": "function", "function": function} for function in FUNCTIONS.values()]
        with suppress(TemplateError):
            return self._render(messages, tools, _THINKING_ON, **options)
        return ""


def _shared_start(turn: str, prompt: str) -> str:
    """As `turn` spells it, for white space may differ. It never ends within a marker."""
    end = 0
    for ours, theirs in zip(*map(_MARKER_OR_CHARACTER.finditer, (turn, prompt)), strict=False):
        if ours[0] != theirs[0]:
            break
        end = ours.end()
    return turn[:end]
