"""Turns a function into a CUDA graph."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Graph(NamedTuple):
    replay: Callable[[], None]
    output: Tensor  # a graph that was captured earlier may overwrite it


class Recorder:
    """Its graphs share their memory, so capture the largest first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared: tuple[torch.cuda.Stream, torch.cuda._POOL_HANDLE] | None = None

    def capture(self, function: Callable[[], Tensor]) -> Graph:
        """`function` may also be called for real, so it must be harmless."""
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
