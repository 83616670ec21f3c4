"""The interface of the back ends of multi-head latent attention (MLA)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from outrider_kernels.attention import SequenceBatch
from outrider_kernels.attention.base import Ints
from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.norm_rope.reference import RMSNormWeights


@dataclass(frozen=True)
class LatentAttentionSpec:
    """What the layers of one cache group share. `heads` are this rank's."""

    heads: int
    kv_lora_rank: int
    nope_dim: int  # the part of a head's key that is projected from the latent
    rope_dim: int  # the part that all heads share, and that RoPE rotates
    value_dim: int
    page_tokens: int
    max_row_pages: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    invariant: bool = False  # batch-invariant: no bit depends on the other queries
    sparse: bool = False  # the back end gets only short contexts, and none in a graph

    @property
    def cache_dim(self) -> int:
        return self.kv_lora_rank + self.rope_dim

    def cache_shape(self, pages: int) -> tuple[int, ...]:
        """On every device, a slot holds the normed latent and then the rotated shared key."""
        return (pages, self.page_tokens, self.cache_dim)


class LatentInputs(NamedTuple):
    """A layer's projections, before any norm or rotation. A back end may overwrite them."""

    queries: Tensor  # [tokens, heads, nope_dim + rope_dim]; only the tokens may be strided
    latents: Tensor  # [tokens, kv_lora_rank + rope_dim]; the tokens may be strided
    cos_sin: Tensor | None  # [tokens, rope_dim], as for `rope_and_cache`; None is no rotation
    slots: Tensor  # [tokens], each page * page_tokens + offset


class LatentWeights(NamedTuple):
    """What a layer has between its latents and its heads' keys and values."""

    norm: RMSNormWeights  # of the latent
    kv_b: Tensor  # [heads, nope_dim + value_dim, kv_lora_rank], contiguous, in the model's type


class LatentAttentionImpl(Protocol):
    """Causal attention over a paged latent cache: planned once a step, run once a layer."""

    def plan(self, sequences: SequenceBatch) -> None: ...

    def rope_and_cache(self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor) -> None:
        """Rotates the queries in place, and writes the normed latents and rotated keys to `cache`.

        It is called once for all the tokens of a pass, so it must not depend on the plan.
        """

    def run(self, queries: Tensor, weights: LatentWeights, cache: Tensor, out: Tensor) -> None:
        """Attends to `cache`, for queries that `rope_and_cache` has seen.

        cache: of `cache_shape`, contiguous. Slots never written may hold NaN.
        out: [tokens, heads, value_dim], contiguous.

        In a prefill graph, a `decode` and then a `prefill` are run on the same arguments, each
        planned for some of the tokens. Each must leave the other's outputs alone.
        """


class FusedLatentAttention(ABC):
    """A `LatentAttentionImpl` with fewer kernels for a pass in which it has all the tokens."""

    @abstractmethod
    def rope_and_run(
        self, inputs: LatentInputs, weights: LatentWeights, cache: Tensor, out: Tensor
    ) -> None:
        """`rope_and_cache`, and then `run`."""


class LimitedInGraphs(ABC):
    """A back end whose prefill graphs are right for any chunks, but slow for some."""

    @abstractmethod
    def suits_graph(self, query_counts: Ints, kv_counts: Ints) -> bool:
        """False if a step with these chunks is faster outside a graph."""


class LatentAttentionBackend(Protocol):
    """As `AttentionBackend`, for one `LatentAttentionSpec`."""

    name: ClassVar[str]
    fast_paths: FastPaths

    @property
    def supports_graphs(self) -> bool: ...

    def prefill(self, graph_tokens: int | None = None) -> LatentAttentionImpl: ...

    def decode(self, graph_rows: int | None = None, queries: int = 1) -> LatentAttentionImpl: ...
