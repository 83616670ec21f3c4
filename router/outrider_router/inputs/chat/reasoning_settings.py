"""Turns a request's reasoning effort and thinking switch into a chat template's variables."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_EFFORTS = ("low", "medium", "high")
_SWITCHES = ("enable_thinking", "thinking")
_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength")
_EFFORT_FLAGS = {"low_effort": ("minimal", "low"), "medium_effort": ("minimal", "low", "medium")}
_NO_SUCH_EFFORT = "probe"
# What tells the templates that drop earlier turns' reasoning to keep it, in each family's words.
KEEP_ALL_REASONING = {
    **dict.fromkeys(("preserve_thinking", "keep_past_thinking"), True),
    **dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), False),
}


class ReasoningControls:
    """Which reasoning variables a template reads, found by rendering with and without them."""

    def __init__(self, prompt: Callable[..., str]) -> None:
        """`prompt` renders one message with the given variables; it is empty if that fails."""
        self._prompt = prompt

    def variables(
        self, given: dict[str, Any], effort: str | None, enabled: bool | None, budget: int | None
    ) -> dict[str, Any]:
        """`given`, with the settings added under the template's own names."""
        variables = dict(given)
        thinks = wants_thinking(given, effort, enabled)
        if thinks is not None:
            # Only those that it reads: to a model with none, a grammar must not offer reasoning.
            variables = dict.fromkeys(self._switches, thinks) | variables
        if budget is not None and self._reads_budget:
            variables.setdefault("thinking_budget", budget)
        if effort is not None and (effort != "none") == thinks:
            return variables | self._effort_variables(effort)
        if thinks is None or self._switches:
            return (variables | self._effort_variables(effort)) if effort else variables
        if not thinks:  # the effort is its only switch
            return self._effort_variables("none") | variables
        return (
            self._effort_variables("medium") | variables if self._is_off_by_default else variables
        )

    def _effort_variables(self, effort: str) -> dict[str, Any]:
        variables: dict[str, Any] = {
            flag: True for flag in self._flags if effort in _EFFORT_FLAGS[flag]
        }
        for name, taken in self._efforts.items():
            if effort in taken or effort not in _EFFORTS:  # a template may have words of its own
                variables[name] = effort
            elif effort != "none" or not self._switches:
                variables[name] = _nearest(effort, taken)
        # A template may read it only in conversations unlike the made-up one.
        return variables if self._efforts else {"reasoning_effort": effort} | variables

    @cached_property
    def _switches(self) -> list[str]:
        return [name for name in _SWITCHES if self._differs(name, True, False)]

    @cached_property
    def _flags(self) -> list[str]:
        return [name for name in _EFFORT_FLAGS if self._differs(name, True, False)]

    @cached_property
    def _reads_budget(self) -> bool:
        return self._differs("thinking_budget", 512, 4096)

    @cached_property
    def _is_off_by_default(self) -> bool:
        names = [name for name, taken in self._efforts.items() if "none" in taken]
        return bool(names) and self._prompt() == self._prompt(**dict.fromkeys(names, "none"))

    @cached_property
    def _efforts(self) -> dict[str, tuple[str, ...]]:
        """The values that each effort variable takes."""
        taken = {name: self._values_of(name) for name in _EFFORT_NAMES}
        return {name: values for name, values in taken.items() if set(values) - {"none"}}

    def _values_of(self, name: str) -> tuple[str, ...]:
        switched_on = dict.fromkeys(self._switches, True)
        texts = {e: self._prompt(**switched_on, **{name: e}) for e in (*_EFFORTS, _NO_SUCH_EFFORT)}
        unknown = texts.pop(_NO_SUCH_EFFORT)
        if {*texts.values()} == {unknown}:
            return ()
        if unknown and len({*texts.values()}) == len(texts):  # it writes any word
            return _EFFORTS if self._switches else _USUAL_EFFORTS
        # One that falls back to its default for a word has not taken it, unless it is that word.
        return tuple(
            e for e, text in texts.items() if text and (text != unknown or e in text.lower())
        )

    def _differs(self, name: str, one: Any, other: Any) -> bool:
        first, second = self._prompt(**{name: one}), self._prompt(**{name: other})
        return bool(first and second) and first != second


def wants_thinking(given: dict[str, Any], effort: str | None, enabled: bool | None) -> bool | None:
    """None if the request does not say. A switch among the variables wins, under either name."""
    switches = [bool(given[name]) for name in _SWITCHES if name in given]
    choices = (*switches, enabled, None if effort is None else effort != "none")
    return next((choice for choice in choices if choice is not None), None)


def _nearest(effort: str, taken: tuple[str, ...]) -> str:
    """The higher of two that are as near. Some effort never becomes none."""
    wanted = _EFFORTS.index(effort)
    levels = [one for one in reversed(taken) if one != "none"]
    return min(levels, key=lambda one: abs(_EFFORTS.index(one) - wanted))
