"""The flashdecoding back end of latent attention, in Triton."""

from typing import ClassVar

from outrider_kernels.attention.base import Ints
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.latent_attention.base import (
    LatentAttentionImpl,
    LatentAttentionSpec,
    LimitedInGraphs,
)
from outrider_kernels.latent_attention.flashdecoding.decode import MAX_QUERIES, LatentDecode
from outrider_kernels.latent_attention.flashdecoding.expanded import fits_one_pass
from outrider_kernels.latent_attention.flashdecoding.prefill import AbsorbedPrefill, LatentPrefill


class LatentFlashDecodingBackend(LimitedInGraphs):
    """Decodes in the absorbed form, and prefills in whichever form is less work."""

    name: ClassVar[str] = "flashdecoding"
    supports_graphs: ClassVar[bool] = True

    def __init__(self, spec: LatentAttentionSpec, fast_paths: FastPaths = frozenset()) -> None:
        self._spec = spec
        self.fast_paths = (fast_paths | {FastPath.TRITON_DECODE}) - {FastPath.SHARED_PREFIX}
        if spec.invariant:
            self.fast_paths -= {FastPath.FA3}

    def suits_graph(self, query_counts: Ints, kv_counts: Ints) -> bool:
        """A graph absorbs what it has no room to expand, which takes several times as long."""
        spec = self._spec
        return spec.invariant or spec.sparse or fits_one_pass(query_counts, kv_counts, spec)

    def prefill(self, graph_tokens: int | None = None) -> LatentAttentionImpl:
        create = AbsorbedPrefill if self._spec.invariant else LatentPrefill
        return create(self._spec, self.fast_paths, graph_tokens)

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> LatentAttentionImpl:
        if self._spec.invariant or queries > MAX_QUERIES:
            return AbsorbedPrefill(self._spec, self.fast_paths, graph_rows and graph_rows * queries)
        return LatentDecode(self._spec, self.fast_paths, graph_rows, queries)
