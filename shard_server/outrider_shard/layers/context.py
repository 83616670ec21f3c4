"""What layers are given: once to load, and then for each pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from outrider_kernels.attention import Attention, Sequences
from outrider_kernels.linear_attention import DeltaRule
from outrider_kernels.lora import Slots
from outrider_kernels.ops import Ops
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.layers.splits import Piece
from outrider_shard.lora.sites import Sites
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.quantization.matrices import Matrices
from outrider_shard.quantization.unpacked import Readable, cut
from outrider_shard.weights.readers import Weights

PAGE_TOKENS = 16
# The cache groups: layers that keep every token's KV, and those with a window or a state.
FULL, SIDE = range(2)
NO_FEATURE = -1

_Item = TypeVar("_Item")


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def of_group(items: Sequence[_Item], group: int) -> _Item:
    """Without pages of its own, as in a draft model, the side group uses the full group's."""
    return items[min(group, len(items) - 1)]


@dataclass(frozen=True)
class Loader:
    spec: DecoderSpec
    matrices: Matrices
    ranks: ParallelState
    ops: Ops
    sites: Sites | None = None
    fp8_cache: torch.dtype | None = None
    prefix: str = ""

    @property
    def weights(self) -> Weights:
        return self.matrices.weights

    def within(self, name: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self.weights.read(self.prefix + name, shape, *part)

    def read_matrix(self, piece: Piece, *, may_round: bool = True) -> Readable:
        name, outputs, inputs = piece
        options = {"transposed": self.spec.names.transposed, "may_round": may_round}
        part = self.matrices.read(
            self.prefix + name, piece.shape, outputs.part, inputs.part, **options
        )
        return cut(part, outputs.within_part)

    def adapters(self, pieces: Sequence[Piece]) -> Slots | None:
        """For the product of these pieces, if any adapter may add to it."""
        named = [piece._replace(name=self.prefix + piece.name) for piece in pieces]
        return self.sites.open(named) if self.sites else None


class Cache(NamedTuple):
    """What one layer keeps."""

    group: int
    shape: Callable[[int], tuple[int, ...]]  # for so many pages
    dtype: torch.dtype
    device: torch.device


class ImageTokens(NamedTuple):
    """What a vision model's pass has beside its tokens' ids, if it has any prompt."""

    features: Tensor  # [all slots, hidden]
    slots: Tensor  # [tokens]; `NO_FEATURE` for text
    rope_offsets: Tensor  # [3, tokens]: for time, height and width, on top of the row's shift


@dataclass(frozen=True)
class Tokens:
    """The tokens of one pass."""

    ids: Tensor
    positions: Tensor
    rows: Tensor
    page_tables: Sequence[Tensor]
    row_lengths: Tensor  # [2, all rows]
    row_adapters: Tensor  # [all rows]: slots
    row_shifts: Tensor  # [all rows]: from a position to RoPE's, after the row's last image
    images: ImageTokens | None = None
    _slots: dict[int, Tensor] = field(default_factory=dict)

    @property
    def prompt_lengths(self) -> Tensor:
        return self.row_lengths[0][self.rows]

    @property
    def sent_lengths(self) -> Tensor:
        """Of the tokens that each one's row came with: more than the prompt, if it was resumed."""
        return self.row_lengths[1][self.rows]

    @property
    def adapter_slots(self) -> Tensor:
        return self.row_adapters[self.rows]

    def slots(self, group: int) -> Tensor:
        """Where each one's KV goes."""
        if group not in self._slots:
            pages = of_group(self.page_tables, group)[self.rows, self.positions // PAGE_TOKENS]
            self._slots[group] = (self.positions % PAGE_TOKENS).add_(pages, alpha=PAGE_TOKENS)
        return self._slots[group]


class AttentionMetadata(dict[int, Attention | DeltaRule]):
    """What mixes tokens, for each cache group that has layers."""

    def plan(self, by_group: Sequence[Sequences]) -> None:
        for group, mixer in self.items():
            mixer.plan(of_group(by_group, group))


class ModelInput(NamedTuple):
    tokens: Tokens
    runs: Sequence[tuple[slice, AttentionMetadata]]  # each planned for its run of the tokens
    wanted: Tensor | None = None  # the tokens whose hidden states are used; None is all

    def mixers(self, group: int) -> list[tuple[slice, Any]]:
        return [(span, mixers[group]) for span, mixers in self.runs]
