"""Our Triton attention. It reads lengths on the device, so most steps send no new plan."""

from typing import ClassVar

from outrider_kernels.attention.base import Attention, Geometry
from outrider_kernels.attention.flashdecoding.decode import (
    MOST_ROTATING_ROWS,
    Decode,
    RotatingDecode,
)
from outrider_kernels.attention.flashdecoding.prefill import Prefill
from outrider_kernels.attention.flashdecoding.tiles import narrow_tiling, wide_tiling
from outrider_kernels.fast_paths import FastPath, FastPaths


class FlashDecodingBackend:
    name: ClassVar[str] = "flashdecoding"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, geometry: Geometry, fast_paths: FastPaths = frozenset()) -> None:
        self._geometry = geometry
        self.fast_paths = (fast_paths - {FastPath.FA3}) | {FastPath.TRITON_DECODE}
        if geometry.invariant:
            self.fast_paths -= {FastPath.SHARED_PREFIX}

    def prefill(self, graph_tokens: int | None = None) -> Attention:
        return Prefill(self._geometry, graph_tokens)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> Attention:
        geometry = self._geometry
        if narrow_tiling(geometry, queries).lanes > wide_tiling(geometry).lanes:
            return Prefill(geometry, queries)
        is_lone = queries == 1 and not geometry.invariant and not geometry.fp8_cache
        if is_lone and graph_rows is not None and graph_rows <= MOST_ROTATING_ROWS:
            return RotatingDecode(geometry, self.fast_paths, graph_rows)
        return Decode(geometry, self.fast_paths, graph_rows, queries)
