"""Turns a function into a graph: a CUDA graph, or a recording of the CPU kernels."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, library_for
from outrider_kernels.cpu.recording import GraphMemoryPool, record
from outrider_kernels.fast_paths import FastPaths


class Graph(NamedTuple):
    """A captured function, and the tensor that each replay writes."""

    replay: Callable[[], None]
    output: Tensor  # a graph that was captured earlier may overwrite it

    def run(self, rows: int) -> Tensor:
        """Replays it, and returns the output without its padding."""
        self.replay()
        return self.output[:rows]


class GraphRecorder(Protocol):
    """Captures graphs. They share one memory pool, so capture the largest first."""

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """`function` may also be run eagerly, so its side effects must be harmless."""


def graph_recorder_for(device: torch.device, fast_paths: FastPaths) -> GraphRecorder:
    library = library_for(fast_paths)
    return CudaGraphRecorder(device) if library is None else CpuGraphRecorder(library)


class CpuGraphRecorder:
    """Records calls to the CPU kernels, to replay them without Python."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._pool = GraphMemoryPool()

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        return Graph(*record(self._library, self._pool, function))


class CudaGraphRecorder:
    """Captures CUDA graphs on one side stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared: tuple[torch.cuda.Stream, torch.cuda._POOL_HANDLE] | None = None

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        if self._shared is None:
            self._shared = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
            torch.cuda.synchronize()
            with torch.cuda.stream(self._shared[0]):
                function()  # libraries set themselves up for a stream on its first use
            torch.cuda.synchronize()
        stream, pool = self._shared
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also wait for the device and empty the allocator, every time.
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="relaxed")  # kernels may be loaded
            try:
                output = function()
            finally:
                graph.capture_end()
        return Graph(graph.replay, output)
