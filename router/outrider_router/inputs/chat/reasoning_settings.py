"""Turns a request's reasoning effort and thinking switch into a chat template's variables."""

from typing import Any

from outrider_router.inputs.chat.template import REASONING_SWITCHES, ChatTemplate


def reasoning_variables(
    template: ChatTemplate, given: dict[str, Any], effort: str | None, enabled: bool | None
) -> dict[str, Any]:
    """`given`, with the settings added."""
    variables = dict(given)
    if enabled is False:
        effort = "none"
    if effort is not None:
        variables["reasoning_effort"] = effort
    elif enabled is None:
        return variables
    # A switch that the request sets wins, even if this template reads the other one.
    switches = (given[name] for name in REASONING_SWITCHES if name in given)
    thinks = next(switches, enabled or effort != "none")
    # To a model that has no switch, a grammar must not offer reasoning.
    for name in filter(template.mentions, REASONING_SWITCHES):
        variables.setdefault(name, thinks)
    return variables
