"""Guesses a tool format from a chat template's source."""

from outrider_router.outputs.formats.catalog import (
    BARE_JSON,
    GRANITE_3,
    HERMES,
    MISTRAL,
    MISTRAL_WITH_ARGS,
)
from outrider_router.outputs.formats.description import ToolFormat

__all__ = ["BARE_JSON", "ToolFormat", "detect_format"]


def detect_format(template: str) -> ToolFormat | None:
    """From a chat template's source."""
    if "tools" not in template or "<function=" in template or "<arg_key>" in template:
        return None  # the last two write arguments as XML, within Hermes's tags
    if "[TOOL_CALLS]" in template:
        return MISTRAL_WITH_ARGS if "[ARGS]" in template else MISTRAL
    if "<|tool_call|>" in template and "<|start_of_role|>" in template:
        return GRANITE_3
    if "<tool_call>" in template:
        return HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return BARE_JSON
    return None
