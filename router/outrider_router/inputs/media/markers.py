"""Marks where a text has its images, videos and recordings.

An item is its URL between two markers that no client knows, so a message's content stays a string.
"""

import re
import secrets
from typing import NamedTuple

_MARK = secrets.token_hex(16)
# A URL may hold one level of brackets. No character is read twice by attempts that fail.
_URL = r"(?:[^()]++|\([^()]*+\))*+"
_ANY_MARKDOWN = re.compile(rf"!\[\]\(({_URL})\)")
_MARKDOWN_WITH_SCHEME = re.compile(rf"!\[\]\(((?i:https?://|data:){_URL})\)")


class Source(NamedTuple):
    """An item as a request names it."""

    url: str
    modality: str
    low_detail: bool


def mark_url(url: str, *, modality: str = "image", low_detail: bool = False) -> str:
    return mark(f"{modality} {int(low_detail)} {url}")


def mark(item: str) -> str:
    """Undoes `split` for one item."""
    return f"{_MARK}{item}{_MARK}"


def source_of(item: str) -> Source:
    modality, low_detail, url = item.split(" ", 2)
    return Source(url, modality, low_detail == "1")


def modality_of(item: str) -> str:
    return item[: item.index(" ")]


def label_of(item: str) -> str:
    """What stands for it in a text."""
    return f"[{modality_of(item)}]"


def split(text: str) -> tuple[list[str], list[str]]:
    """The segments of text, and the items between them."""
    parts = text.split(_MARK)
    return parts[::2], parts[1::2]


def join(segments: list[str], between: list[str]) -> str:
    return "".join(segment + one for segment, one in zip(segments, [*between, ""], strict=True))


def from_markdown(text: str, *, needs_scheme: bool = False) -> str:
    """TGI's `![](URL)`."""
    pattern = _MARKDOWN_WITH_SCHEME if needs_scheme else _ANY_MARKDOWN
    segments, items = split(text)
    marked = [pattern.sub(lambda found: mark_url(found[1]), segment) for segment in segments]
    return join(marked, list(map(mark, items)))


def refusal(modality: str) -> str:
    return f"this model takes no {'images' if modality == 'image' else modality}"
