"""The pages that one request holds, in every cache group."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.kv_cache.eviction import Retention
from outrider_router.kv_cache.radix_tree import Node


class EncoderKey(NamedTuple):
    """Requests to an encoder-decoder share their cross-attention pages if this is equal."""

    name: Hashable
    token_count: int


@dataclass(slots=True, eq=False)
class PageTable:
    """A request's page table (block table) in one cache group. Entries before `first` are freed."""

    pages: list[int]
    first: int = 0
    cached_end: int = 0  # the entries before it have been offered to the prefix cache
    sent_end: int = 0  # the shards know the entries before it
    output_checkpoints: list[int] = field(default_factory=list)  # positions of its cached states

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    def take_unsent(self) -> tuple[int, list[int]]:
        """The first index that the shards do not know yet, and the pages from there."""
        start, self.sent_end = max(self.sent_end, self.first), self.first + len(self.pages)
        return start, self.pages[start - self.first :]


@dataclass(slots=True, eq=False)
class PageAllocation:
    """A request's pages. It starts as a pinned prefix match, and each group adds its table."""

    pages: list[int]  # of full attention
    shared_pages: int  # so many leading pages are in the radix tree, ending at `node`
    node: Node
    scope: bytes
    token_count: int  # at admission
    encoder_key: EncoderKey | None = None
    matched_pages: int = 0  # the prefix hit as far as full attention goes
    # The prefix hit that is used. Shared pages beyond it are recomputed: for another cache group,
    # for their prompt logprobs, or with the rest of their image.
    cached_tokens: int = 0
    tables: dict[int, PageTable] = field(default_factory=dict)  # by cache group
    copies: list[pb.PageCopy] = field(default_factory=list)  # for the step that admits it
    checkpoints: dict[int, Retention] = field(default_factory=dict)  # states to save, by position
    turn: object = field(default_factory=object)  # labels those that its next turn supersedes

    def move_pages(self, moved: Mapping[int, Mapping[int, int]]) -> None:
        """Follow each group's pages to their new places, of which the shards are yet to be told."""
        firsts: dict[int, int] = {}  # by list, since the full groups share one
        for group, table in self.tables.items():
            targets, pages = moved.get(group, {}), table.pages
            if targets and not targets.keys().isdisjoint(pages):
                firsts[id(pages)] = next(i for i, page in enumerate(pages) if page in targets)
                pages[:] = [targets.get(page, page) for page in pages]
            if id(pages) in firsts:
                table.sent_end = min(table.sent_end, table.first + firsts[id(pages)])
