"""The prefix cache: a radix tree from runs of tokens to the pages that hold their KV."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    TokenIds: TypeAlias = array[int]
else:  # msgspec reads it, and Python 3.11 cannot subscript it
    TokenIds = array

_MAX_TRIED = 16  # of a node's children, which may be thousands


def pack(token_ids: Sequence[int]) -> TokenIds:
    """In 64 bits, which have room for enough of an image's hash in a single token."""
    return array("Q", token_ids)


@dataclass(slots=True, eq=False)
class Node:
    """A run of pages that follows its parent's."""

    tokens: TokenIds  # whole pages
    pages: list[int]
    parent: "Node | None"
    scope: bytes
    pins: int = 0  # its own and its descendants'
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by their first page's tokens


class RadixTree:
    """Knows only tokens and pages. Pinning a node keeps it and its ancestors from eviction.

    Equal tokens share pages only within one `scope`.
    """

    def __init__(self, page_tokens: int) -> None:
        self.evictable_pages = 0
        self.now = 0  # the time with which unpinned nodes are stamped
        self._page_tokens = page_tokens
        self._root = Node(pack([]), [], None, b"")
        # Least recently used first. A node is unpinned before its parent, so the first is a leaf.
        self._unpinned: OrderedDict[Node, int] = OrderedDict()

    @property
    def oldest_use(self) -> int:
        """When the next page to be evicted was last in use."""
        return next(iter(self._unpinned.values()), self.now)

    @property
    def oldest_pages(self) -> int:
        """How many pages were last used with that one, in its node."""
        return len(next(iter(self._unpinned), self._root).pages)

    def find(self, scope: bytes, tokens: TokenIds) -> list[int]:
        """The leading pages of `tokens` that the tree holds."""
        pages = []
        for node, count in self._walk(scope, tokens):
            pages += node.pages[:count]
        return pages

    def complete(self, scope: bytes, tokens: TokenIds) -> "TokenIds | None":
        """`tokens` end within a page. Gives them with the rest of such a page in the tree."""
        path, start = self._walk(scope, tokens), len(tokens) - len(tokens) % self._page_tokens
        if sum(count for _, count in path) * self._page_tokens < start:
            return None
        last, count = path[-1] if path else (self._root, 0)
        runs = [last.tokens[count * self._page_tokens :][: self._page_tokens]]
        if not runs[0]:
            children = islice(last.children.values(), _MAX_TRIED)
            runs = [child.tokens[: self._page_tokens] for child in children if child.scope == scope]
        found = (run for run in runs if run[: len(tokens) - start] == tokens[start:])
        return next((tokens[:start] + run for run in found), None)

    def pin(self, scope: bytes, tokens: TokenIds) -> tuple[Node, list[int]]:
        """Pin the longest prefix of `tokens` in the tree. Returns its last node and its pages."""
        last = self._root
        pages: list[int] = []
        for node, count in self._walk(scope, tokens):
            if node.pins == 0:
                self.evictable_pages -= count
            if count < len(node.pages):
                last = self._split(node, count)
            else:
                last = node
                self._unpinned.pop(node, None)
            last.pins += 1
            pages += last.pages
        return last, pages

    def extend(self, pinned: Node, scope: bytes, tokens: TokenIds, pages: list[int]) -> Node | None:
        """Add `pages` after `pinned`, and move the caller's pin to the node that they end.

        Returns None, and changes nothing, if the tree already goes on with the same page.
        """
        key = self._key(scope, tokens)
        if key in pinned.children:
            return None
        if pinned.pins == 1 and not pinned.children:  # so a prompt's chunks add no depth
            pinned.tokens += tokens
            pinned.pages += pages
            return pinned
        pinned.children[key] = Node(tokens, pages, pinned, scope, pins=1)
        return pinned.children[key]

    def unpin(self, node: Node) -> None:
        while node.parent is not None:
            node.pins -= 1
            if node.pins == 0:
                self._unpinned[node] = self.now
                self.evictable_pages += len(node.pages)
            node = node.parent

    def pinned_pages(self, node: Node) -> int:
        """How many of the pages up to the end of `node` are pinned."""
        count = 0
        while node.parent is not None:
            count += len(node.pages) if node.pins else 0
            node = node.parent
        return count

    def evict(self, page_count: int) -> list[int]:
        """Take `page_count` of the `evictable_pages`, from the ends of the oldest leaves."""
        evicted: list[int] = []
        while len(evicted) < page_count:
            leaf = next(iter(self._unpinned))
            kept = max(len(leaf.pages) - (page_count - len(evicted)), 0)
            if kept == 0:
                assert leaf.parent is not None
                del leaf.parent.children[self._key(leaf.scope, leaf.tokens)], self._unpinned[leaf]
            evicted += reversed(leaf.pages[kept:])
            del leaf.pages[kept:], leaf.tokens[kept * self._page_tokens :]
        self.evictable_pages -= page_count
        return evicted

    def evictable(self) -> Iterator[int]:
        """The pages, in the order in which `evict` would take them."""
        return (page for node in self._unpinned for page in reversed(node.pages))

    def move_pages(self, targets: Mapping[int, int]) -> None:
        """Replace these pages, wherever they are."""
        nodes = [self._root]
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            if not targets.keys().isdisjoint(node.pages):
                node.pages = [targets.get(page, page) for page in node.pages]

    def _key(self, scope: bytes, tokens: TokenIds, start: int = 0) -> bytes:
        return scope + tokens[start : start + self._page_tokens].tobytes()

    def _walk(self, scope: bytes, tokens: TokenIds) -> list[tuple[Node, int]]:
        """The nodes along `tokens`, each with how many of its pages match."""
        path = []
        node, start = self._root, 0
        while child := node.children.get(self._key(scope, tokens, start)):
            count = self._common_pages(child, tokens[start : start + len(child.tokens)])
            path.append((child, count))
            if count < len(child.pages):
                break
            node, start = child, start + len(child.tokens)
        return path

    def _common_pages(self, node: Node, tokens: TokenIds) -> int:
        if tokens == node.tokens:
            return len(node.pages)
        same, different = 1, len(node.pages)
        while different - same > 1:
            middle = (same + different) // 2
            span = slice(same * self._page_tokens, middle * self._page_tokens)
            if tokens[span] == node.tokens[span]:
                same = middle
            else:
                different = middle
        return same

    def _split(self, node: Node, page_count: int) -> Node:
        """Move the first pages to a new parent. `node` keeps its end, so its holders are right."""
        assert node.parent is not None
        token_count = page_count * self._page_tokens
        upper = Node(
            node.tokens[:token_count], node.pages[:page_count], node.parent, node.scope, node.pins
        )
        node.parent.children[self._key(node.scope, upper.tokens)] = upper
        del node.tokens[:token_count], node.pages[:page_count]
        upper.children[self._key(node.scope, node.tokens)] = node
        node.parent = upper
        return upper
