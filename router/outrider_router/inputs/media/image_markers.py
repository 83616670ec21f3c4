"""Marks where a text has its images.

An image is its URL between two markers that no client knows, so a message's content stays a string.
"""

import re
import secrets

_MARK = secrets.token_hex(16)
_LOW_DETAIL = secrets.token_hex(16)  # before a URL
# A URL may hold one level of brackets. No character is read twice by attempts that fail.
_URL = r"(?:[^()]++|\([^()]*+\))*+"
_ANY_MARKDOWN = re.compile(rf"!\[\]\(({_URL})\)")
_MARKDOWN_WITH_SCHEME = re.compile(rf"!\[\]\(((?i:https?://|data:){_URL})\)")


def mark_url(url: str, *, low_detail: bool = False) -> str:
    return f"{_MARK}{_LOW_DETAIL if low_detail else ''}{url}{_MARK}"


def read_detail(marked: str) -> tuple[str, bool]:
    """The URL alone, and whether it is wanted in low detail."""
    return marked.removeprefix(_LOW_DETAIL), marked.startswith(_LOW_DETAIL)


def split(text: str) -> tuple[list[str], list[str]]:
    """The segments of text, and the URLs between them."""
    parts = text.split(_MARK)
    return parts[::2], parts[1::2]


def join(segments: list[str], between: list[str]) -> str:
    return "".join(segment + one for segment, one in zip(segments, [*between, ""], strict=True))


def from_markdown(text: str, *, needs_scheme: bool = False) -> str:
    """TGI's `![](URL)`."""
    pattern = _MARKDOWN_WITH_SCHEME if needs_scheme else _ANY_MARKDOWN
    segments, urls = split(text)
    marked = [pattern.sub(lambda found: mark_url(found[1]), segment) for segment in segments]
    return join(marked, list(map(mark_url, urls)))
