"""Finds the rows of a step whose pages begin alike, so that a shard may read those pages once."""

from bisect import insort
from collections import defaultdict
from typing import NamedTuple

from outrider_router.kv_cache.allocation import Lease
from outrider_router.kv_cache.radix_tree import Node

LEAST_SHARED_TOKENS = 128


class Group(NamedTuple):
    places: list[int]  # among the leases
    page_count: int

    @property
    def saved_pages(self) -> int:
        return (len(self.places) - 1) * self.page_count


class GroupFinder:
    """Decoding rows keep their shared pages, so the tree is walked only when the rows change."""

    def __init__(self, page_tokens: int) -> None:
        self._least_pages = -(-LEAST_SHARED_TOKENS // page_tokens)
        self._leases: list[Lease] = []
        self._groups: list[Group] = []

    def __call__(self, leases: list[Lease]) -> list[Group]:
        if leases != self._leases:
            self._leases, self._groups = leases, _find_groups(leases, self._least_pages)
        return self._groups


def _find_groups(leases: list[Lease], least_pages: int) -> list[Group]:
    """The groups that save the most reading, with no lease in two."""
    # A shared node is known by its depth too, and the deepest are settled first.
    below: dict[int, dict[Node, tuple[list[int], list[Group]]]] = defaultdict(dict)
    for place, lease in enumerate(leases):
        node, depth = lease.node, lease.shared_pages
        while node.pins == 1 and node.parent is not None:
            node, depth = node.parent, depth - len(node.pages)
        if depth >= least_pages:
            below[depth].setdefault(node, ([], []))[0].append(place)

    found: list[Group] = []
    depths = sorted(below)
    while depths:
        depth = depths.pop()
        for node, (places, groups) in below.pop(depth).items():
            whole = Group(places, depth)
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
