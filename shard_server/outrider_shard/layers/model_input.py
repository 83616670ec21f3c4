"""What a model is given for one forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.indexing import indexing_ops_for
from outrider_kernels.paged_tokens import PagedTokens
from outrider_shard.layers.cache_spec import PAGE_TOKENS, AttentionCacheSpec, CacheSpec

NO_FEATURE = -1


class ImageInputs(NamedTuple):
    """A vision model's inputs beside the token ids, in a pass that prefills."""

    features: Tensor  # [all slots, hidden]
    slots: Tensor  # [tokens]; `NO_FEATURE` for text
    rope_offsets: Tensor  # [3, tokens]: for time, height and width, on top of the row's shift


class RowRope(NamedTuple):
    """What multimodal RoPE keeps for each row."""

    shifts: Tensor  # [all rows]: from a position to RoPE's, after the row's last image
    block_offsets: Tensor  # [3, all rows]: for `AtBlockStart`


@dataclass(frozen=True)
class InputTokens:
    """The tokens of one pass."""

    ids: Tensor
    positions: Tensor
    rows: Tensor
    page_tables: Sequence[Tensor]
    row_lengths: Tensor  # [2, all rows]
    row_adapters: Tensor  # [all rows]: slots
    row_rope: RowRope | None  # None if the model is given only text
    images: ImageInputs | None = None
    _slots: dict[int, Tensor] = field(default_factory=dict)

    @property
    def prompt_lengths(self) -> Tensor:
        return self.row_lengths[0][self.rows]

    @property
    def sent_lengths(self) -> Tensor:
        """For each token, the length that its row arrived with: over the prompt's if resumed."""
        return self.row_lengths[1][self.rows]

    @property
    def adapter_slots(self) -> Tensor:
        return self.row_adapters[self.rows]

    def slots(self, group: int) -> Tensor:
        """Each token's KV slot in a cache group."""
        if group not in self._slots:
            tokens = PagedTokens(self.page_tables[group], self.rows, self.positions, PAGE_TOKENS)
            self._slots[group] = indexing_ops_for(self.rows.device).slots(tokens)
        return self._slots[group]


class PlannedKernel(Protocol):
    """Attention or a recurrence, planned once a step. How to run it, only its layers know."""

    def plan(self, sequences: SequenceBatch) -> None: ...


@runtime_checkable
class VerifyingKernel(Protocol):
    """A recurrence that leaves its states as they were, until it is told what was accepted."""

    def commit(self, counts: Tensor) -> None: ...


class AttentionMetadata(NamedTuple):
    """For each cache spec on this rank: the kernel that runs its layers, and its cache group."""

    kernels: Mapping[CacheSpec, PlannedKernel]
    group_ids: Mapping[CacheSpec, int]

    def plan(self, by_group: Sequence[SequenceBatch]) -> None:
        for spec, kernel in self.kernels.items():
            sequences = by_group[self.group_ids[spec]]
            sees_ahead = sequences.last_seen is not None
            if sees_ahead and isinstance(spec, AttentionCacheSpec) and spec.always_causal:
                sequences = replace(sequences, last_seen=None)
            kernel.plan(sequences)

    def commit(self, counts: Tensor) -> None:
        """After a pass that verified drafts, advances the recurrent states. It can be captured.

        counts: [sequences], int64 and contiguous: how many of each one's tokens are kept, from 1
        up, or 0 for padding. Call it before `computed_tokens` advances, and before the next pass.
        """
        for kernel in self.kernels.values():
            if isinstance(kernel, VerifyingKernel):
                kernel.commit(counts)


class ModelInput(NamedTuple):
    """One forward pass. A layer finds what concerns it by its cache spec."""

    tokens: InputTokens
    segments: Sequence[tuple[slice, AttentionMetadata]]  # each planned for its run of the tokens
    output_indices: Tensor | None = None  # the tokens whose hidden states are used; None is all
    max_kv_count: int | None = None  # the longest row's length on the host, outside graphs

    def kernels(self, spec: CacheSpec) -> list[tuple[slice, Any]]:
        """The planned attention kernel for each run of the tokens."""
        return [(span, metadata.kernels[spec]) for span, metadata in self.segments]

    def paged(self, spec: CacheSpec) -> PagedTokens:
        """The tokens with such a layer's page table."""
        tokens, group = self.tokens, self.segments[0][1].group_ids[spec]
        return PagedTokens(tokens.page_tables[group], tokens.rows, tokens.positions, PAGE_TOKENS)

    def slot_mapping(self, spec: CacheSpec) -> Tensor:
        """Where in such a layer's cache each token's KV goes."""
        return self.tokens.slots(self.segments[0][1].group_ids[spec])
