"""What layers are given: once to load, and then for each pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from outrider_kernels.attention import Attention
from outrider_kernels.ops import Ops
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.ranks import Ranks
from outrider_shard.weights.readers import Weights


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


class Tokens(NamedTuple):
    """The tokens of one pass. All are [tokens]."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # where each one's KV goes


class Batch(NamedTuple):
    tokens: Tokens
    attentions: Sequence[tuple[slice, Attention]]  # each planned for its run of the tokens
