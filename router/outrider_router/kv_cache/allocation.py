"""The pages that one request holds."""

from dataclasses import dataclass, field

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.radix_tree import Node
from outrider_router.kv_cache.side_cache import Holding


@dataclass(slots=True, eq=False)
class PageAllocation:
    pages: list[int]
    shared_pages: int  # these lead, belong to the tree and end at `node`; the rest are private
    node: Node
    scope: bytes
    # At admission. Shared pages beyond them are computed again: for their side pages, for their
    # scores, or with the rest of their image.
    cached_tokens: int
    side: Holding | None = None
    copies: list[pb.PageCopy] = field(default_factory=list)  # for the step that admits it
    _told: tuple[int, int] = (0, 0)

    def take_news(self) -> list[tuple[int, list[int]]]:
        """For each cache group, the pages added since the last call, and the first one's index."""
        side, (told, told_side) = self.side, self._told
        self._told = len(self.pages), side.end if side else 0
        news = [(told, self.pages[told:])]
        if side:
            start = max(told_side, side.first)
            news.append((start, side.pages[start - side.first :]))
        return news
