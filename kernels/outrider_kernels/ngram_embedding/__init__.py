"""Per-layer embeddings (PLE) of hashed n-grams, from a table in host memory."""

from typing import Protocol

import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ngram_embedding.reference import (
    GateWeights,
    NGramSpec,
    NGramTable,
    TorchNGramEmbedding,
)
from outrider_kernels.paged_tokens import PagedTokens

__all__ = ["GateWeights", "NGramOps", "NGramSpec", "NGramTable", "ngram_ops_for"]


class NGramOps(Protocol):
    """One device's implementation. `states` is as `NGramSpec.cache_shape` says.

    As for the delta rule, the page table names a state for each page of tokens, and a state holds
    what follows the last of its tokens. States may lie any distance apart.
    """

    def look_up(
        self, ids: Tensor, table: NGramTable, states: Tensor, tokens: PagedTokens
    ) -> Tensor:
        """[tokens, heads * head_dim]: a row for each head, or zeros if another rank has it."""

    def add(
        self,
        streams: Tensor,
        projected: Tensor,
        weights: GateWeights,
        ids: Tensor,
        states: Tensor,
        tokens: PagedTokens,
    ) -> None:
        """Adds the gated values and their convolution to `streams`, and advances the states.

        streams: [tokens, streams, hidden].
        projected: [tokens, streams + 1, hidden], a key for each stream and then the value.
        """


def ngram_ops_for(
    spec: NGramSpec,
    dtype: torch.dtype,
    device: torch.device,
    fast_paths: FastPaths,
    *,
    invariant: bool,
) -> NGramOps:
    if device.type != "cuda":
        return TorchNGramEmbedding(spec, dtype, invariant=invariant)
    from outrider_kernels.ngram_embedding.fused import FusedNGramEmbedding

    return FusedNGramEmbedding(spec, dtype, fast_paths)
