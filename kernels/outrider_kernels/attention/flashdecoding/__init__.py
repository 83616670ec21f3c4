"""The flashdecoding back end: paged attention in Triton, with KV splits and cascade attention."""

from typing import ClassVar

from outrider_kernels.attention.base import AttentionImpl, AttentionSpec
from outrider_kernels.attention.flashdecoding.decode import Decode
from outrider_kernels.attention.flashdecoding.decode_tilings import narrow_tiling
from outrider_kernels.attention.flashdecoding.fused_rope import MAX_FUSED_ROPE_ROWS, FusedRopeDecode
from outrider_kernels.attention.flashdecoding.invariant import InvariantDecode
from outrider_kernels.attention.flashdecoding.prefill import (
    CausalSelector,
    Prefill,
    suits_hopper_kernel,
)
from outrider_kernels.attention.flashdecoding.tiles import wide_tiling
from outrider_kernels.fast_paths import FastPath, FastPaths


class FlashDecodingBackend:
    """Its kernels read lengths on the device, so most steps upload no new plan."""

    name: ClassVar[str] = "flashdecoding"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: AttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._spec = spec
        self.fast_paths = fast_paths | {FastPath.TRITON_DECODE}
        if not suits_hopper_kernel(spec):
            self.fast_paths -= {FastPath.FA3}

    def prefill(self, graph_tokens: int | None = None) -> AttentionImpl:
        spec = self._spec
        if FastPath.FA3 not in self.fast_paths:
            return Prefill(spec, graph_tokens)
        from outrider_kernels.attention.flashdecoding.prefill import hopper

        causal = hopper.HopperPrefill(spec, graph_tokens, hopper.hopper_tiling(spec))
        return causal if graph_tokens else CausalSelector(causal, Prefill(spec, None))

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> AttentionImpl:
        spec = self._spec
        if narrow_tiling(spec, queries).block_m > wide_tiling(spec).block_m:
            return self.prefill(graph_rows and graph_rows * queries)
        if spec.invariant:
            return InvariantDecode(spec, self.fast_paths, graph_rows, queries)
        can_fuse = queries == 1 and not spec.fp8_cache
        if can_fuse and graph_rows is not None and graph_rows <= MAX_FUSED_ROPE_ROWS:
            return FusedRopeDecode(spec, self.fast_paths, graph_rows)
        return Decode(spec, self.fast_paths, graph_rows, queries)
