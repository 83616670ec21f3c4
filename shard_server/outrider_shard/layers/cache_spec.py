"""What each layer keeps in the KV cache, and how layers form cache groups.

A `CacheSpec` describes the whole layer, before tensor parallelism splits its heads, and leaves out
the dtype. So it is the same on every rank. Layers with equal specs form a cache group: they share
a page table, a page count and an attention back end. Specs are tuples, which hash quickly.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from outrider_proto import generate_pb2 as pb

PAGE_TOKENS = 16
CROSS_GROUP = 1  # an encoder-decoder has just two groups


class AttentionCacheSpec(NamedTuple):
    """Paged keys and values: of every token, or of a sliding window."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    chunked: bool = False  # the window starts anew at each multiple of its size
    has_sinks: bool = False
    always_causal: bool = False  # even where an image's tokens see each other in other layers


class LatentCacheSpec(NamedTuple):
    """Paged latents of every token, for multi-head latent attention. Each rank keeps them whole."""

    query_heads: int
    kv_lora_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    scale: float


class CompressedCacheSpec(NamedTuple):
    """A cache of compressed attention: its entries, or something of each token in a window.

    Each rank keeps it whole. Its kernels need no plan, so it has no attention back end.
    """

    query_heads: int
    window: int | None = None


class StateCacheSpec(NamedTuple):
    """The recurrent state of linear attention or a state-space layer. A page holds one state.

    In Mamba's terms, the fields are the groups, the heads, the state size and the head size.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class CrossCacheSpec(NamedTuple):
    """Paged keys and values of an encoder's output, which the decoder only reads."""

    query_heads: int
    head_dim: int
    scale: float
    max_tokens: int


class PrivateCacheSpec(NamedTuple):
    """A cache that the model keeps itself. Pages only account for its memory."""

    values_per_token: int


CacheSpec = (
    AttentionCacheSpec
    | LatentCacheSpec
    | CompressedCacheSpec
    | StateCacheSpec
    | CrossCacheSpec
    | PrivateCacheSpec
)


class LayerCache(NamedTuple):
    """This rank's part of one layer's cache."""

    spec: CacheSpec
    # What its back end is made for: this rank's heads. `AttentionBackends` goes by its type.
    kernel_spec: Hashable
    shape: Callable[[int], tuple[int, ...]]  # for so many pages
    dtype: torch.dtype  # may differ within a group: FP8 does not suit every layer
    device: torch.device

    @property
    def page_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.dtype.itemsize


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def describe_group(spec: CacheSpec | None) -> pb.CacheGroup:
    """The group as the router sees it. None stands for a first group that no layer uses."""
    group = pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL, page_tokens=PAGE_TOKENS)
    if isinstance(spec, StateCacheSpec):
        group.kind = pb.CacheGroup.KIND_STATE
    elif isinstance(spec, CrossCacheSpec):
        group.kind = pb.CacheGroup.KIND_CROSS
    elif isinstance(spec, PrivateCacheSpec):
        group.kind = pb.CacheGroup.KIND_PRIVATE
    elif isinstance(spec, AttentionCacheSpec | CompressedCacheSpec) and spec.window:
        group.kind, group.window_tokens = pb.CacheGroup.KIND_WINDOW, spec.window
        group.is_chunked = isinstance(spec, AttentionCacheSpec) and spec.chunked
    return group


def keeps_every_token(group: pb.CacheGroup) -> bool:
    return group.kind in (pb.CacheGroup.KIND_FULL, pb.CacheGroup.KIND_PRIVATE)


def group_specs(layer_specs: Iterable[CacheSpec]) -> list[CacheSpec | None]:
    """Each group's spec, in the layers' order, except that group 0 always keeps every token."""
    specs = list(dict.fromkeys(layer_specs))
    first = next((spec for spec in specs if keeps_every_token(describe_group(spec))), None)
    return [first, *(spec for spec in specs if spec != first)]
