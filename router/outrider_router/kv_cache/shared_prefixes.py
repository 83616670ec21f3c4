"""Finds the rows of a step whose pages begin alike, so that a shard may read those pages once."""

from bisect import insort
from collections import defaultdict
from typing import NamedTuple

from outrider_router.kv_cache.allocation import PageAllocation
from outrider_router.kv_cache.radix_tree import Node

LEAST_SHARED_TOKENS = 128


class SharedPrefixGroup(NamedTuple):
    places: list[int]  # among the leases
    page_count: int

    @property
    def saved_pages(self) -> int:
        return (len(self.places) - 1) * self.page_count


class SharedPrefixFinder:
    """Decoding rows keep their shared pages, so the tree is walked only when the rows change."""

    def __init__(self, page_tokens: int) -> None:
        self._least_pages = -(-LEAST_SHARED_TOKENS // page_tokens)
        self._allocations: list[PageAllocation] = []
        self._groups: list[SharedPrefixGroup] = []

    def __call__(self, allocations: list[PageAllocation]) -> list[SharedPrefixGroup]:
        if allocations != self._allocations:
            self._allocations, self._groups = (
                allocations,
                _find_groups(allocations, self._least_pages),
            )
        return self._groups


def _find_groups(allocations: list[PageAllocation], least_pages: int) -> list[SharedPrefixGroup]:
    """The groups that save the most reading, with no lease in two."""
    # A shared node is known by its depth too, and the deepest are settled first.
    below: dict[int, dict[Node, tuple[list[int], list[SharedPrefixGroup]]]] = defaultdict(dict)
    for place, allocation in enumerate(allocations):
        node, depth = allocation.node, allocation.shared_pages
        while node.pins == 1 and node.parent is not None:
            node, depth = node.parent, depth - len(node.pages)
        if depth >= least_pages:
            below[depth].setdefault(node, ([], []))[0].append(place)

    found: list[SharedPrefixGroup] = []
    depths = sorted(below)
    while depths:
        depth = depths.pop()
        for node, (places, groups) in below.pop(depth).items():
            whole = SharedPrefixGroup(places, depth)
            best = [whole] if whole.saved_pages > sum(g.saved_pages for g in groups) else groups
            upper = depth - len(node.pages)
            if node.parent is None or upper < least_pages:
                found += best
                continue
            if upper not in below:
                insort(depths, upper)
            their_places, their_groups = below[upper].setdefault(node.parent, ([], []))
            their_places += places
            their_groups += best
    return found
