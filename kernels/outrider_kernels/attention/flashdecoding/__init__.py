"""Our Triton attention. It reads lengths on the device, so most steps send no new plan."""

from typing import ClassVar

from outrider_kernels.attention.base import AttentionImpl, AttentionSpec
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

    def __init__(self, attention_spec: AttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._attention_spec = attention_spec
        self.fast_paths = (fast_paths - {FastPath.FA3}) | {FastPath.TRITON_DECODE}
        if attention_spec.invariant:
            self.fast_paths -= {FastPath.SHARED_PREFIX}

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        return Prefill(self._attention_spec, graph_tokens)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        attention_spec = self._attention_spec
        if narrow_tiling(attention_spec, queries).lanes > wide_tiling(attention_spec).lanes:
            return Prefill(attention_spec, queries)
        is_lone = queries == 1 and not attention_spec.invariant and not attention_spec.fp8_cache
        if is_lone and graph_rows is not None and graph_rows <= MOST_ROTATING_ROWS:
            return RotatingDecode(attention_spec, self.fast_paths, graph_rows)
        return Decode(attention_spec, self.fast_paths, graph_rows, queries)
