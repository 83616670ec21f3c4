"""Finds the rows of a step whose pages begin alike, so that a shard may read those pages once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from outrider_router.scheduling.pool import Lease
from outrider_router.scheduling.radix import Node


class Group(NamedTuple):
    places: list[int]  # among the leases
    page_count: int

    @property
    def saved_pages(self) -> int:
        return (len(self.places) - 1) * self.page_count


def find_groups(leases: Sequence[Lease], least_pages: int) -> list[Group]:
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
    while below:
        depth = max(below)
        for node, (places, groups) in below.pop(depth).items():
            whole = Group(places, depth)
            best = [whole] if whole.saved_pages > sum(g.saved_pages for g in groups) else groups
            if node.parent is None or depth - len(node.pages) < least_pages:
                found += best
            else:
                above = below[depth - len(node.pages)].setdefault(node.parent, ([], []))
                above[0].extend(places)
                above[1].extend(best)
    return found
