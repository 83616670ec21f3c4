"""Writes what `--trace-content` records as span attributes, within a size that collectors take."""

from collections.abc import Mapping
from typing import Any

import msgspec

# By attribute: its messages, parts or tools. A client's JSON in them is `msgspec.Raw`.
Content = Mapping[str, list[dict[str, Any]]]

MAX_ATTRIBUTE_BYTES = 512 << 10  # a span has four, and a gRPC collector takes 4 MiB at once
TRUNCATED = "outrider.content_truncated"
_MIN_TEXT_CHARS = 256
_MAX_PARTS = 512  # of a message that is truncated
_encode = msgspec.json.encode


def content_attributes(content: Content, max_bytes: int) -> dict[str, Any]:
    """Each is a JSON array of at most `max_bytes`. This may take long."""
    attributes: dict[str, Any] = {}
    for name, items in content.items():
        kept, max_chars = _last_that_fit(items, None, max_bytes), max_bytes
        # Long texts lose their middles first, and only then are the oldest items left out.
        while len(kept) < len(items) and max_chars > _MIN_TEXT_CHARS:
            max_chars = max(max_chars // 2, _MIN_TEXT_CHARS)
            kept = _last_that_fit(items, max_chars, max_bytes)
        if max_chars < max_bytes or len(kept) < len(items):
            attributes[TRUNCATED] = True
        attributes[name] = f"[{b','.join(kept).decode()}]"
    return attributes


def _last_that_fit(
    items: list[dict[str, Any]], max_chars: int | None, max_bytes: int
) -> list[bytes]:
    kept, size = [], 1
    for item in reversed(items):
        encoded = _encode(item if max_chars is None else _truncated(item, max_chars))
        if (size := size + len(encoded) + 1) > max_bytes:
            break
        kept.append(encoded)
    return kept[::-1]


def _truncated(value: Any, max_chars: int) -> Any:
    match value:
        case str() if len(value) > max_chars:
            half = max_chars // 2
            return f"{value[:half]}[{len(value) - 2 * half} characters omitted]{value[-half:]}"
        case msgspec.Raw() if len(value) > max_chars:
            return _truncated(bytes(value).decode(), max_chars)
        case list():
            return [_truncated(item, max_chars) for item in value[:_MAX_PARTS]]
        case dict():
            # A tool's `parameters` must be a schema, which a part of one is not.
            kept = (k for k in value if k != "parameters" or len(value[k]) <= max_chars)
            return {key: _truncated(value[key], max_chars) for key in kept}
    return value
