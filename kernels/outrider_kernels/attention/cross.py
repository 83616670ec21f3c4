"""Cross-attention on the paged kernels: every query sees all of its row's encoder tokens.

In its `SequenceBatch`, `computed_tokens` has the position of each row's last key, and `kv_counts`
the number of keys. A decode kernel takes that for a query at the last position. A prefill kernel is
told by `last_seen`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention.base import (
    AttentionBackend,
    AttentionImpl,
    AttentionSpec,
    SequenceBatch,
)
from outrider_kernels.fast_paths import FastPath, FastPaths

Chooser = Callable[[AttentionSpec, str | None, FastPaths], tuple[AttentionBackend, str]]

_ONLY_CAUSAL = frozenset({FastPath.FA3, FastPath.SHARED_PREFIX})


class CrossAttentionBackend:
    """Wraps a back end whose kernels read lengths on the device, which flashinfer's do not."""

    name: ClassVar[str] = "cross"

    def __init__(
        self, spec: AttentionSpec, forced: str | None, fast_paths: FastPaths, choose: Chooser
    ) -> None:
        if spec.device.type == "cuda" and forced != "paged":
            forced = "flashdecoding"
        self._device = spec.device
        self._inner, _ = choose(spec, forced, fast_paths - _ONLY_CAUSAL)
        self.supports_graphs = self._inner.supports_graphs
        self.fast_paths = self._inner.fast_paths | (fast_paths & _ONLY_CAUSAL)

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        return CrossPrefill(self._inner.prefill(graph_tokens), graph_tokens, self._device)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        assert queries == 1, "the kernels would hide the last keys from the first queries"
        return self._inner.decode(graph_rows)


class CrossPrefill:
    """Gives each query its row's last key."""

    def __init__(
        self, inner: AttentionImpl, graph_tokens: int | None, device: torch.device
    ) -> None:
        self._inner = inner
        self._static = None
        if graph_tokens is not None:
            self._static = torch.zeros(graph_tokens, dtype=torch.int64, device=device)

    def plan(self, sequences: SequenceBatch) -> None:
        count = int(sequences.query_counts.sum()) if self._static is None else len(self._static)
        tokens = torch.arange(count, device=sequences.rows.device)
        # A graph's tokens that are in no sequence count as the first's or the last's, unread.
        owners = torch.bucketize(tokens, sequences.query_starts[1:], right=True)
        rows = sequences.rows[owners.clamp_(max=len(sequences.rows) - 1)]
        last_seen = torch.index_select(sequences.computed_tokens, 0, rows, out=self._static)
        self._inner.plan(replace(sequences, last_seen=last_seen))

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._inner.run(queries, cache, out, sinks)
