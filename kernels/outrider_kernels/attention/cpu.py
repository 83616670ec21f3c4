"""Paged attention on an x86 CPU, over the cache that `CpuOps` writes."""

from typing import ClassVar

import torch
from torch import Tensor

from outrider_kernels.attention.base import (
    AttentionImpl,
    AttentionSpec,
    BiasedAttention,
    SequenceBatch,
)
from outrider_kernels.attention.relative_bias import describe_bias
from outrider_kernels.cpu import Library
from outrider_kernels.cpu.packing import describe_cache
from outrider_kernels.fast_paths import FastPaths

_TASK_ROWS = 48  # query heads that share one read of the keys
_TASKS_PER_THREAD = 4  # with fewer, each sequence's keys are split too
_NO_WINDOW = 2**31 - 1


class CpuBackend:
    """`paged` in C++. The kernel reads lengths as it runs, so a recording can replay it."""

    name: ClassVar[str] = "paged"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths, library: Library) -> None:
        self._spec = spec
        self._library = library
        self.fast_paths = fast_paths

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        group = self._spec.query_heads // self._spec.kv_heads
        return CpuAttention(self._spec, self._library, max(_TASK_ROWS // group, 1))

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        return CpuAttention(self._spec, self._library, queries)


class CpuAttention(BiasedAttention):
    """Each task of the kernel takes `task_tokens` tokens of one KV head."""

    def __init__(self, spec: AttentionSpec, library: Library, task_tokens: int) -> None:
        self._spec = spec
        self._library = library
        self._task_tokens = task_tokens

    def plan(self, sequences: SequenceBatch) -> None:
        self._sequences = sequences

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._run(queries, cache, out, sinks, None)

    def run_biased(self, queries: Tensor, cache: Tensor, out: Tensor, bias: Tensor) -> None:
        self._run(queries, cache, out, None, bias)

    def _run(
        self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None, bias: Tensor | None
    ) -> None:
        spec, sequences = self._spec, self._sequences
        tokens, heads, head_dim = queries.shape
        if queries.dtype != out.dtype or queries.stride()[1:] != (head_dim, 1):
            raise ValueError("a token's queries must be contiguous, and of the output's type")
        if sinks is not None and (sinks.dtype, sinks.shape) != (torch.float32, (heads,)):
            raise ValueError("the sinks must be one float32 for each query head")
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
            *(float(spec.scale), spec.window or _NO_WINDOW, spec.chunked),
            *(float(spec.softcap or 0), None if sinks is None else sinks.contiguous()),
            *(*describe_bias(bias, heads), self._task_tokens, partials),
        )
        self._library.call("paged_attention", *arguments)
        if partials is not None:
            self._library.call("merge_splits", *arguments)
