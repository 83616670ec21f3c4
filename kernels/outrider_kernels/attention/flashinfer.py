"""Attention by flashinfer, which plans each step on the host. Import this only on CUDA.

Our own kernels stand in for it where they are faster: in decode, and in a prefill's CUDA graph.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import flashinfer
import numpy as np
import numpy.typing as npt
import torch
from flashinfer.compilation_context import CompilationContext
from torch import Tensor

from outrider_kernels.attention.base import (
    AttentionImpl,
    AttentionSpec,
    BackendUnavailableError,
    SequenceBatch,
)
from outrider_kernels.attention.flashdecoding import FlashDecodingBackend
from outrider_kernels.attention.flashdecoding.prefill import CausalSelector
from outrider_kernels.attention.page_lists import pack_pages
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.transfer import stage

_WORKSPACE_BYTES = 512 << 20  # for the partials of KV splits, in float32
# fa3 neither packs GQA heads into its tiles nor splits keys, so short chunks underuse the GPU.
_FA3_MIN_MEAN_QUERIES = 256
_GRAPH_PLAN_BYTES = 256 << 10  # flashinfer's default is 8 MiB a graph, and as much again pinned


class FlashInferBackend:
    """flashinfer's wrappers, with flashdecoding for what it does faster."""

    name: ClassVar[str] = "flashinfer"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        check_usable(spec.device, spec.dtype, invariant=spec.invariant)
        self._spec = spec
        self._triton = FlashDecodingBackend(spec, fast_paths)
        self.fast_paths = fast_paths
        self._bytes = partial(torch.zeros, dtype=torch.uint8, device=spec.device)
        self._ints = partial(torch.zeros, dtype=torch.int32, device=spec.device)
        self._workspace = _workspace(spec.device)
        self._graph_pages = self._ints(0)
        # The first plan compiles a kernel. Find out now if it cannot, while there is a fallback.
        self._build_kernel(query_count=1)
        try:
            self._build_kernel(_FA3_MIN_MEAN_QUERIES)
        except BackendUnavailableError:
            self.fast_paths -= {FastPath.FA3}

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        if graph_tokens is not None:
            return self._triton.prefill(graph_tokens)
        create = partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, self._workspace)
        fa2 = _Prefill(self._spec, create(backend="fa2"))
        has_fa3 = FastPath.FA3 in self.fast_paths
        for_long = _Prefill(self._spec, create(backend="fa3")) if has_fa3 else fa2
        return CausalSelector(_LengthSelector(fa2, for_long), self._triton.prefill())

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        if FastPath.TRITON_DECODE in self.fast_paths or queries > 1:
            return self._triton.decode(graph_rows, queries)
        # Without tensor cores, flashinfer rejects groups of 5 and 7 query heads.
        create = partial(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper,
            self._workspace,
            use_tensor_cores=True,
            backend="fa2",
        )
        if graph_rows is None:
            return _Decode(self._spec, create())
        # Graphs run one at a time, so they share the list of pages.
        if len(self._graph_pages) < (max_pages := graph_rows * self._spec.max_row_pages):
            self._graph_pages = self._ints(max_pages)
        wrapper = create(
            use_cuda_graph=True,
            paged_kv_indptr_buffer=self._ints(graph_rows + 1),
            paged_kv_indices_buffer=self._graph_pages,
            paged_kv_last_page_len_buffer=self._ints(graph_rows),
        )
        wrapper.reset_workspace_buffer(self._workspace, self._bytes(_GRAPH_PLAN_BYTES))
        return _Decode(self._spec, wrapper)

    def _build_kernel(self, query_count: int) -> None:
        zero, table, count = (
            self._ints(1).long(),
            self._ints(1, query_count),
            np.array([query_count]),
        )
        with reporting_build_errors():
            self.prefill().plan(SequenceBatch(table, zero, zero, zero, count, count))


@contextmanager
def reporting_build_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BackendUnavailableError(f"flashinfer cannot build its kernels: {cause}") from error


def host_starts(counts: npt.NDArray[np.int64], device: torch.device) -> Tensor:
    """On the host: flashinfer would wait for the device to copy them back."""
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return stage(starts, device)


def list_pages(sequences: SequenceBatch, page_tokens: int) -> tuple[Tensor, Tensor]:
    """Where each sequence's pages start in one list, and that list, which is on the device."""
    table = sequences.page_table
    starts = host_starts(-(-sequences.kv_counts // page_tokens), table.device)
    pages = table.new_empty(int(starts[-1]))
    pack_pages(table, sequences.rows, starts.to(table.device, non_blocking=True), pages)
    return starts, pages


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """All back ends share it, since their kernels run on one stream."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def check_usable(device: torch.device, dtype: torch.dtype, *, invariant: bool) -> None:
    if invariant:
        raise BackendUnavailableError("flashinfer is not deterministic across batches")
    if dtype == torch.float32:
        raise BackendUnavailableError("flashinfer has no float32")
    # Modules for other GPUs load and plan without an error, and fail only when they run.
    major, minor = torch.cuda.get_device_capability(device)
    for built_major, built_minor in CompilationContext().TARGET_CUDA_ARCHS:
        minimum = int(built_minor.rstrip("af"))  # code for "9.0a" runs on 9.0 alone
        if built_major == major and (minor == minimum if "a" in built_minor else minor >= minimum):
            return
    raise BackendUnavailableError(
        f"FLASHINFER_CUDA_ARCH_LIST lacks this GPU's compute capability, {major}.{minor}"
    )


class _LengthSelector:
    """Picks a kernel for each step by its mean chunk length."""

    def __init__(self, for_short: AttentionImpl, for_long: AttentionImpl) -> None:
        self._for_short = self._planned = for_short
        self._for_long = for_long

    def plan(self, sequences: SequenceBatch) -> None:
        is_long = sequences.query_counts.mean() >= _FA3_MIN_MEAN_QUERIES
        self._planned = self._for_long if is_long else self._for_short
        self._planned.plan(sequences)

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        self._planned.run(queries, cache, out, sinks)


class _WrapperAttention(ABC):
    def __init__(self, spec: AttentionSpec, wrapper: Any) -> None:
        self._spec = spec
        self._wrapper = wrapper
        self._plan_copied = torch.cuda.Event()

    def plan(self, sequences: SequenceBatch) -> None:
        spec = self._spec
        page_starts, pages = list_pages(sequences, spec.page_tokens)
        last_offsets = (sequences.kv_counts - 1) % spec.page_tokens
        last_page_tokens = stage((last_offsets + 1).astype(np.int32), spec.device)
        # A wrapper may write every plan to the same pinned buffer. The last one is copied out
        # as its step begins, so this wait still leaves the device a whole step of work.
        self._plan_copied.synchronize()
        self._plan(
            sequences,
            page_starts,
            pages,
            last_page_tokens,
            spec.query_heads,
            spec.kv_heads,
            spec.head_dim,
            spec.page_tokens,
            sm_scale=spec.scale,
            q_data_type=spec.dtype,
        )
        self._plan_copied.record()

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        # Our kernels let a dependent one start early, and we do not rely on flashinfer's to wait.
        run = partial(self._wrapper.run, queries, (cache[0], cache[1]), out=out, enable_pdl=False)
        if sinks is None:
            run()
        else:  # a sink only takes a share of the softmax; flashinfer's log-sum-exp is in base 2
            _, lse = run(return_lse=True)
            out.mul_(torch.sigmoid(lse * math.log(2) - sinks)[..., None])

    @abstractmethod
    def _plan(self, sequences: SequenceBatch, *args: Any, **kwargs: Any) -> None:
        """Call the wrapper's `plan`, given the arguments that both kinds take."""


class _Prefill(_WrapperAttention):
    def _plan(self, sequences: SequenceBatch, *args: Any, **kwargs: Any) -> None:
        starts = host_starts(sequences.query_counts, self._spec.device)
        self._wrapper.plan(starts, *args, causal=True, **kwargs)


class _Decode(_WrapperAttention):
    def _plan(self, sequences: SequenceBatch, *args: Any, **kwargs: Any) -> None:
        self._wrapper.plan(*args, **kwargs)
