"""What a tool may be called, and how many tools a request may have."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from pydantic import Field

from outrider_router.errors import ToolError

MAX_TOOLS = 512
ToolName = Annotated[str, Field(pattern="^[A-Za-z0-9_.:/-]{1,128}$")]

_Tool = TypeVar("_Tool")


def by_unique_name(named: Sequence[tuple[str, _Tool]]) -> dict[str, _Tool]:
    """Raises `ToolError` if a name repeats."""
    if len(by_name := dict(named)) < len(named):
        raise ToolError("tools: two tools have the same name")
    return by_name
