"""What layers are given: once to load, and then for each pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.ops import Ops
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.ranks import Ranks
from outrider_shard.weights.readers import Weights

PAGE_TOKENS = 16


@dataclass(frozen=True)
class Loader:
    spec: DecoderSpec
    weights: Weights
    ranks: Ranks
    ops: Ops
    prefix: str = ""

    def within(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self.weights.read(self.prefix + name, shape, *part)


@dataclass(frozen=True)
class Tokens:
    """The tokens of one pass. All but the page table are [tokens]."""

    ids: Tensor
    positions: Tensor
    rows: Tensor
    page_table: Tensor

    @cached_property
    def slots(self) -> Tensor:
        """Where each one's KV goes."""
        pages = self.page_table[self.rows, self.positions // PAGE_TOKENS]
        return (self.positions % PAGE_TOKENS).add_(pages, alpha=PAGE_TOKENS)


class Batch(NamedTuple):
    tokens: Tokens
    attentions: Sequence[tuple[slice, Attention]]  # each planned for its run of the tokens
    wanted: Tensor | None = None  # the tokens whose hidden states are used; None is all
