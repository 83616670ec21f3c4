"""What the router writes to its exporter, a line of JSON for each tree."""

from typing import Any

import msgspec


class Span(msgspec.Struct, array_like=True):
    """One span, as plain data."""

    name: str
    id: int
    parent_id: int | None  # None for the root
    start_ns: int
    end_ns: int | None = None  # None if it outlived the root
    attributes: dict[str, Any] = {}
    error: str | None = None


class SpanTree(msgspec.Struct, array_like=True):
    """All the spans of one request."""

    trace_id: str
    caller: dict[str, str]  # its W3C headers
    spans: list[Span]  # each after its parent
