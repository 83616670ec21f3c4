"""The interface of the attention back ends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.norm_rope.reference import QKNorm

Ints = npt.NDArray[np.int64]
Position = TypeVar("Position", int, Ints, Tensor)


@dataclass(frozen=True)
class AttentionSpec:
    """What the layers of one cache group share: head sizes, page size, masking and dtypes."""

    query_heads: int
    kv_heads: int
    head_dim: int
    page_tokens: int
    max_row_pages: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    invariant: bool = False  # batch-invariant: no bit depends on the other queries
    # Sliding window, in keys, the query's own included. Pages wholly before it are never read.
    window: int | None = None
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    fp8_cache: torch.dtype | None = None  # without it, the cache is in `dtype`
    # Chunked attention: the window does not slide, but starts anew at each multiple of its size.
    chunked: bool = False
    has_sinks: bool = False  # every layer passes `sinks`
    has_relative_bias: bool = False  # layers call `run_biased`, without sinks or a soft cap

    def first_visible(self, position: Position) -> Position:
        """The first key that a query at `position` sees."""
        if self.window is None:
            return position * 0
        if self.chunked:
            return position // self.window * self.window
        return (position - self.window + 1) * (position >= self.window)


class SharedPrefix(NamedTuple):
    """Sequences whose leading pages are the same and fully computed, for cascade attention."""

    members: Ints  # indices among the sequences
    token_count: int


@dataclass(frozen=True)
class SequenceBatch:
    """The sequences of one forward pass. Each one's queries follow its computed tokens."""

    page_table: Tensor  # [all rows, pages], int32
    computed_tokens: Tensor  # [all rows]
    rows: Tensor  # [sequences]: indices into the two above
    query_starts: Tensor  # [sequences + 1]
    # On the host, for back ends that plan there. Both are [sequences].
    query_counts: Ints
    kv_counts: Ints  # computed tokens plus queries
    shared: Sequence[SharedPrefix] = ()  # a hint; no sequence is in two
    # For bidirectional attention in a prefill: the position of the last key that each query sees,
    # [queries]. It never decreases within a sequence, and is below its `kv_counts`. None is
    # causal. A sliding window still counts back from the query.
    last_seen: Tensor | None = None


class AttentionImpl(Protocol):
    """Attention over paged KV: planned once a step, run once a layer."""

    def plan(self, sequences: SequenceBatch) -> None: ...

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """Attend to `cache`, which already holds the queries' own keys and values.

        queries, out: [tokens, query_heads, head_dim]; only `out` must be contiguous.
        cache: as the `Ops` of the same fast paths write it. Slots never written may hold NaN.
            It is only read, so it may be another layer's.
        sinks: [query_heads] in float32, if the spec has them. Each is one more score in its head's
            softmax, neither scaled nor capped, whose value is zero.
        """


class FusedRopeAttention(ABC):
    """An `AttentionImpl` that can do the work of `rope_and_cache` in the same kernel."""

    @abstractmethod
    def rope_and_run(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        cache: Tensor,
        out: Tensor,
        gates: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """The sigmoid of `gates`, [tokens, query_heads * head_dim], multiplies the result.

        Their tokens must have the stride of those of `qkv`, which may lack the values or the keys
        too, as in `rope_and_cache`.
        """


class BiasedAttention(ABC):
    """An `AttentionImpl` for a spec with `has_relative_bias`."""

    @abstractmethod
    def run_biased(self, queries: Tensor, cache: Tensor, out: Tensor, bias: Tensor) -> None:
        """`run`, with the `relative_bias` of this table added to the scaled scores."""


class AttentionBackend(Protocol):
    """Creates the `AttentionImpl`s for one `AttentionSpec`."""

    name: ClassVar[str]
    fast_paths: FastPaths  # those that it was given, corrected to those that it uses

    @property
    def supports_graphs(self) -> bool: ...

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        """For any number of queries a sequence.

        With `graph_tokens`, the most queries in all, `run` can be captured as `decode`'s can.
        A sequence may then have no query.
        """

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        """For the same few `queries` in every sequence.

        With `graph_rows`, `run` can be captured in a graph and `plan` called between
        replays, always in the same device tensors, and with that many sequences unless the
        back end has `PROMPT_GRAPHS`.

        If it has `TRITON_DECODE`, `kv_counts` may be too low.
        """


class BackendUnavailableError(Exception):
    """A back end cannot serve this model here; the message says why."""
