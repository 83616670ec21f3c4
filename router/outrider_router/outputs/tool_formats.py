"""Older names of two things in `formats`."""

from outrider_router.outputs.formats.catalog import BARE_JSON
from outrider_router.outputs.formats.description import ToolFormat

__all__ = ["BARE_JSON", "ToolFormat"]
