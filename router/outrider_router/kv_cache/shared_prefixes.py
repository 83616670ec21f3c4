"""Finds the rows of a step with a common prefix, whose pages cascade attention reads once."""

from bisect import insort
from collections import defaultdict
from typing import NamedTuple

from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.radix_tree import Node

MIN_SHARED_TOKENS = 128


class SharedPrefixGroup(NamedTuple):
    """Decoding rows whose first `page_count` pages are the same."""

    row_indices: list[int]  # among the allocations
    page_count: int

    @property
    def saved_pages(self) -> int:
        return (len(self.row_indices) - 1) * self.page_count


class SharedPrefixFinder:
    """Finds the groups. Rows keep their pages, so the tree is walked only when the rows change."""

    def __init__(self, page_tokens: int) -> None:
        self._min_pages = -(-MIN_SHARED_TOKENS // page_tokens)
        self._allocations: list[PageAllocation] = []
        self._groups: list[SharedPrefixGroup] = []

    def __call__(self, allocations: list[PageAllocation]) -> list[SharedPrefixGroup]:
        if allocations != self._allocations:
            self._allocations = allocations
            self._groups = _find_groups(allocations, self._min_pages)
        return self._groups


def _find_groups(allocations: list[PageAllocation], min_pages: int) -> list[SharedPrefixGroup]:
    """The groups that save the most reading, with no allocation in two."""
    # A shared node is known by its depth too, and the deepest are decided first.
    below: dict[int, dict[Node, tuple[list[int], list[SharedPrefixGroup]]]] = defaultdict(dict)
    for index, allocation in enumerate(allocations):
        node, depth = allocation.node, allocation.shared_pages
        while node.pins == 1 and node.parent is not None:
            node, depth = node.parent, depth - len(node.pages)
        if depth >= min_pages:
            below[depth].setdefault(node, ([], []))[0].append(index)

    found: list[SharedPrefixGroup] = []
    depths = sorted(below)
    while depths:
        depth = depths.pop()
        for node, (row_indices, groups) in below.pop(depth).items():
            whole = SharedPrefixGroup(row_indices, depth)
            best = [whole] if whole.saved_pages > sum(g.saved_pages for g in groups) else groups
            upper = depth - len(node.pages)
            if node.parent is None or upper < min_pages:
                found += best
                continue
            if upper not in below:
                insort(depths, upper)
            parent_places, parent_groups = below[upper].setdefault(node.parent, ([], []))
            parent_places += row_indices
            parent_groups += best
    return found
