"""What a model family implements for each modality that it takes."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.scheduler.request import Grid, MediaItem


class MediaTokens(NamedTuple):
    """The text that replaces an item's placeholder. It may have other text among its tokens."""

    text: str
    token_count: int  # of the layout's `token` in that text; each takes one feature
    grids: tuple[Grid, ...] = ()
    notes: bytes = b""  # for `prepare`, as `MediaItem.notes`


class PromptRules(NamedTuple):
    """What a family does to the rest of a prompt that has its items."""

    after_items: str = ""  # written after the last one
    after_prompt: str = ""
    adds_special_tokens: bool = True  # the tokenizer's own, such as BOS
    max_bidirectional_tokens: int = 0  # above 0, the whole prompt attends both ways


class MediaLayout(ABC):
    """Turns a file into prompt tokens, and into the input of the shard's encoder.

    Many threads call it at once. For a bad file it raises `MediaError`.
    """

    token: str  # which features replace
    token_id: int
    attends_both_ways = False  # as in `pb.MediaSpan`
    prompt_rules = PromptRules()

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an item."""
        return self.token

    @property
    def framed(self) -> str:
        """The placeholder, with what a chat template would write around it."""
        return self.placeholder

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The largest `token_count` of an item."""

    def beside_others(self) -> "MediaLayout":
        """What reads an item whose prompt has more of its modality."""
        return self

    @abstractmethod
    def read(self, file: bytes, low_detail: bool) -> MediaTokens:
        """Checks the limits. It runs for cached items too, so it should read only headers."""

    @abstractmethod
    def prepare(self, item: MediaItem) -> pb.Media:
        """Decodes it, which may take long."""
