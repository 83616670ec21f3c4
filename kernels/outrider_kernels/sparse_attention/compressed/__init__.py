"""Compressed attention (DeepSeek V4): to a sliding window, and to entries that each pool a group.

There is one KV head, and a key is its own value. An entry lies in the page of its group's last
token, so a page depends on no later token. The ops read only caches, which must already hold the
pass's own tokens.
"""

from typing import Protocol

from torch import Tensor

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.sparse_attention.compressed.reference import (
    CompressedAttentionSpec,
    CompressorWeights,
    PagedCache,
    TorchCompressedAttention,
)

__all__ = [
    "CompressedAttentionOps", "CompressedAttentionSpec", "CompressorWeights", "PagedCache",
    "compressed_attention_for",
]  # fmt: skip


class CompressedAttentionOps(Protocol):
    """One device's implementation. Slots that were never written may hold NaN."""

    def rotate(
        self, x: Tensor, cos_sin: Tensor, norm: Tensor | None = None, *, inverse: bool = False
    ) -> None:
        """In place: an RMSNorm with the weight `norm`, if any, and then RoPE.

        x: [tokens, heads, any width]; the tokens may be strided. RoPE takes its last `rotary_dim`
            channels, in pairs of neighbours.
        cos_sin: [tokens, any width] in float32. Each half starts with the pairs' values.
        """

    def compress(
        self, pending: PagedCache, weights: CompressorWeights, cos_sin: Tensor, entries: PagedCache
    ) -> None:
        """Caches an entry for each token that ends a group, normed and rotated by its `cos_sin`.

        Each channel is a mean of the group's values, weighted by the softmax of their gates.
        pending: a token has its values and then its gates. If groups overlap, either has two
            halves: the first for the next group's entry, and the second for its own.
        """

    def select(
        self, queries: Tensor, head_weights: Tensor, keys: PagedCache, max_kv_count: int
    ) -> Tensor:
        """Each token's row starts with the slots of its best entries, in the order of positions.

        A score is sum(head_weights * relu(queries @ key)), and of equal ones the earliest win.
        The rest of a row is undefined. `max_kv_count` is above every position.
        """

    def attend(
        self,
        queries: Tensor,
        sinks: Tensor,
        window: PagedCache,
        entries: PagedCache | None,
        selected: Tensor | None,
    ) -> Tensor:
        """One softmax over a head's sink, the window, and the `selected` or all complete entries.

        queries: [tokens, heads, head_dim], contiguous. sinks: [heads] in float32.
        """


def compressed_attention_for(
    spec: CompressedAttentionSpec, fast_paths: FastPaths
) -> CompressedAttentionOps:
    if spec.device.type != "cuda":
        return TorchCompressedAttention(spec)
    from outrider_kernels.sparse_attention.compressed.fused import FusedCompressedAttention

    return FusedCompressedAttention(spec, fast_paths)
