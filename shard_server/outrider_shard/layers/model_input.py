"""What a model is given for one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from outrider_kernels.attention import AttentionImpl, SequenceBatch
from outrider_kernels.linear_attention import DeltaRule
from outrider_shard.layers.cache_spec import PAGE_TOKENS, of_group

NO_FEATURE = -1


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


class AttentionMetadata(dict[int, AttentionImpl | DeltaRule]):
    """What mixes tokens, for each cache group that has layers."""

    def plan(self, by_group: Sequence[SequenceBatch]) -> None:
        for group, mixer in self.items():
            mixer.plan(of_group(by_group, group))


class ModelInput(NamedTuple):
    tokens: Tokens
    runs: Sequence[tuple[slice, AttentionMetadata]]  # each planned for its run of the tokens
    wanted: Tensor | None = None  # the tokens whose hidden states are used; None is all

    def mixers(self, group: int) -> list[tuple[slice, Any]]:
        return [(span, mixers[group]) for span, mixers in self.runs]
