"""Attention on an x86 CPU, over the cache that `CpuOps` writes. It reads lengths as it runs."""

from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention.base import AttentionImpl, AttentionSpec, SequenceBatch
from outrider_kernels.cpu import Library
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops.cpu import describe_cache

_TASK_ROWS = 48  # query heads that share one read of the keys
_TASKS_PER_THREAD = 4  # with fewer, threads also share out each sequence's keys
_NO_WINDOW = 2**31 - 1


class CpuBackend:
    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = True

    def __init__(
        self, attention_spec: AttentionSpec, fast_paths: FastPaths, library: Library
    ) -> None:
        self._attention_spec = attention_spec
        self._library = library
        self.fast_paths = fast_paths

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        group = self._attention_spec.query_heads // self._attention_spec.kv_heads
        return _CpuAttention(self._attention_spec, self._library, max(_TASK_ROWS // group, 1))

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        return _CpuAttention(self._attention_spec, self._library, queries)


class _CpuAttention:
    def __init__(self, attention_spec: AttentionSpec, library: Library, task_tokens: int) -> None:
        self._attention_spec = attention_spec
        self._library = library
        self._task_tokens = task_tokens

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, queries: Tensor, cache: Tensor, out: Tensor) -> None:
        attention_spec, sequences = self._attention_spec, self._sequences
        tokens, heads, head_dim = queries.shape
        if queries.dtype != out.dtype or queries.stride()[1:] != (head_dim, 1):
            raise ValueError("a token's queries must be contiguous, and of the output's type")
        shared = None
        tasks = -(-tokens // self._task_tokens) * attention_spec.kv_heads
        if tasks < _TASKS_PER_THREAD * torch.get_num_threads():
            size = tokens * heads * self._library.split_floats(head_dim)
            shared = out.new_empty(size, dtype=torch.float32)
        arguments = (
            *describe_cache(cache, out),
            *(queries, tokens, queries.stride(0), heads // attention_spec.kv_heads, out),
            *(sequences.page_table, sequences.page_table.stride(0), sequences.computed_tokens),
            *(sequences.rows, sequences.query_starts, len(sequences.kv_counts)),
            sequences.last_seen,
            *(
                float(attention_spec.scale),
                attention_spec.window or _NO_WINDOW,
                float(attention_spec.softcap or 0),
            ),
            *(self._task_tokens, shared),
        )
        self._library.call("paged_attention", *arguments)
        if shared is not None:
            self._library.call("merge_splits", *arguments)
