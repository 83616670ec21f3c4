"""`encrypted_content`, in which a client carries reasoning to its next request.

It is encoded, not encrypted: the same item shows the text. So it needs no key, and any Outrider
server can read it.
"""

import base64
from contextlib import suppress

from outrider_router.api.openai_responses.request.input_items import Item
from outrider_router.errors import InvalidRequestError

_PREFIX = "outrider.1."


def encode_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def reasoning_text(item: Item) -> str:
    """The fullest form of it that the item has."""
    if text := "".join(part["text"] for part in item["content"]):
        return text
    encoded = item.get("encrypted_content") or ""
    if encoded.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(encoded.removeprefix(_PREFIX), validate=True).decode()
    summary = "\n\n".join(part["text"] for part in item["summary"])
    if encoded and not summary:
        raise InvalidRequestError(
            "input: a reasoning item's encrypted_content is damaged or from another provider; "
            "leave that item out"
        )
    return summary
