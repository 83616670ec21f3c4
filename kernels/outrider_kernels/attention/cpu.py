"""Paged attention on an x86 CPU, over the cache that `CpuOps` writes."""

from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention.base import AttentionImpl, AttentionSpec, SequenceBatch
from outrider_kernels.attention.paged import ReferenceAttention
from outrider_kernels.cpu import Library
from outrider_kernels.cpu.packing import PANEL, describe_cache
from outrider_kernels.fast_paths import FastPaths

_TASK_ROWS = 48  # query heads that share one read of the keys
_TASKS_PER_THREAD = 4  # with fewer, each sequence's keys are split too
_NO_WINDOW = 2**31 - 1


class CpuBackend:
    """`paged` in C++. The kernel reads lengths as it runs, so a recording can replay it."""

    name: ClassVar[str] = "paged"

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths, library: Library) -> None:
        self._spec = spec
        self._library = library
        self.fast_paths = fast_paths
        self.supports_graphs = not (spec.has_sinks or spec.chunked)  # the C++ has neither

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        if not self.supports_graphs:
            return ReferenceAttention(self._spec, self._unpack)
        group = self._spec.query_heads // self._spec.kv_heads
        return _CpuAttention(self._spec, self._library, max(_TASK_ROWS // group, 1))

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        if not self.supports_graphs:
            return ReferenceAttention(self._spec, self._unpack)
        return _CpuAttention(self._spec, self._library, queries)

    def _unpack(self, pages: Tensor) -> Tensor:
        """From the layout of kernels/csrc/kv_cache.h to the reference's."""
        depth = 2 if self._spec.dtype == torch.bfloat16 else 1
        keys, values = pages.flatten(3).to(self._spec.dtype)
        keys = keys.unflatten(2, (-1, PANEL, depth)).permute(0, 3, 1, 2, 4).flatten(3)
        values = values.unflatten(2, (-1, PANEL // depth, PANEL, depth)).permute(0, 3, 5, 1, 2, 4)
        return torch.stack([keys, values.flatten(4).flatten(1, 2)])[..., : self._spec.head_dim]


class _CpuAttention:
    def __init__(self, spec: AttentionSpec, library: Library, task_tokens: int) -> None:
        self._spec = spec
        self._library = library
        self._task_tokens = task_tokens

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        spec, sequences = self._spec, self._sequences
        tokens, heads, head_dim = queries.shape
        if queries.dtype != out.dtype or queries.stride()[1:] != (head_dim, 1):
            raise ValueError("a token's queries must be contiguous, and of the output's type")
        partials = None
        tasks = -(-tokens // self._task_tokens) * spec.kv_heads
        if tasks < _TASKS_PER_THREAD * torch.get_num_threads():
            size = tokens * heads * self._library.split_floats(head_dim)
            partials = out.new_empty(size, dtype=torch.float32)
        arguments = (
            *describe_cache(cache, out),
            *(queries, tokens, queries.stride(0), heads // spec.kv_heads, out),
            *(sequences.page_table, sequences.page_table.stride(0), sequences.computed_tokens),
            *(sequences.rows, sequences.query_starts, len(sequences.kv_counts)),
            sequences.last_seen,
            *(float(spec.scale), spec.window or _NO_WINDOW, float(spec.softcap or 0)),
            *(self._task_tokens, partials),
        )
        self._library.call("paged_attention", *arguments)
        if partials is not None:
            self._library.call("merge_splits", *arguments)
