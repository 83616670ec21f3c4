"""What a layer keeps in the KV cache, and how pages are counted."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

PAGE_TOKENS = 16
# The cache groups: layers that keep every token's KV, and those with a window or a state.
FULL, SIDE = range(2)

_Item = TypeVar("_Item")


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def of_group(items: Sequence[_Item], group: int) -> _Item:
    """Without pages of its own, as in a draft model, the side group uses the full group's."""
    return items[min(group, len(items) - 1)]


class Cache(NamedTuple):
    """What one layer keeps."""

    group: int
    shape: Callable[[int], tuple[int, ...]]  # for so many pages
    dtype: torch.dtype
    device: torch.device
