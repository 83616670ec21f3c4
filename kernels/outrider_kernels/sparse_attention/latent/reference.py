"""Sparse latent attention in plain PyTorch: the reference, and the CPU's path."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.latent_attention import LatentAttentionSpec, LatentWeights
from outrider_kernels.latent_attention.reference import absorb_queries, project_values
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.reference import IndexerSpec, rotated

MAX_VALUES = 1 << 24  # products or gathered values held at a time


class IndexerInputs(NamedTuple):
    """The indexer's projections, before any norm or rotation."""

    queries: Tensor | None  # [tokens, heads, head_dim], contiguous; None if nothing is selected
    keys: Tensor  # [tokens, head_dim]; the tokens may be strided
    cos_sin: Tensor  # [tokens, rotary_dim] in float32, for a head's first channels
    slots: Tensor  # [tokens], each page * page_tokens + offset


class KeyNorm(NamedTuple):
    """The LayerNorm of the indexer's keys."""

    weight: Tensor
    bias: Tensor
    eps: float


class TorchSparseLatentAttention:
    """A few tokens at a time."""

    def __init__(self, spec: LatentAttentionSpec, indexer: IndexerSpec) -> None:
        self._spec, self._indexer = spec, indexer

    def rope_and_cache(self, inputs: IndexerInputs, norm: KeyNorm, index_cache: Tensor) -> None:
        (queries, keys, cos_sin, slots), rotary_dim = inputs, self._indexer.rotary_dim
        if queries is not None:
            queries.copy_(rotated(queries.float(), cos_sin, rotary_dim))
        affine = norm.weight.float(), norm.bias.float()
        keys = torch.layer_norm(keys[:, None].float(), norm.weight.shape, *affine, norm.eps)
        index_cache.flatten(0, 1)[slots] = rotated(keys, cos_sin, rotary_dim)[:, 0].to(index_cache)

    def select(
        self,
        queries: Tensor,
        head_weights: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        top, size = self._indexer.top_blocks, tokens.page_tokens
        selected = tokens.page_table.new_zeros(len(queries), top)
        for span, positions, pages in tokens.sequences():
            at = torch.arange(positions.stop, device=queries.device)
            keys, slots = (
                index_cache[pages].flatten(0, 1).float(),
                pages[at // size] * size + at % size,
            )
            for part in self._turns(len(positions), self._indexer.heads * positions.stop):
                own, seen = at[positions.start :][part, None], positions[part].stop
                products = queries[span][part].to(torch.float32, copy=True) @ keys[:seen].T
                weights = head_weights[span][part, None].to(torch.float32, copy=True)
                scores = (weights @ products.relu_())[:, 0].masked_fill_(
                    at[:seen] > own, -torch.inf
                )
                best = scores.argsort(dim=1, descending=True, stable=True)[:, :top]
                selected[span][part, : best.shape[1]] = slots[best.sort().values]
        return selected

    def attend(
        self,
        queries: Tensor,
        weights: LatentWeights,
        cache: Tensor,
        selected: Tensor,
        positions: Tensor,
        out: Tensor,
    ) -> None:
        spec, top = self._spec, self._indexer.top_blocks
        for part in self._turns(len(queries), top * spec.cache_dim):
            counts = (positions[part, None] + 1).clamp(max=top)
            is_unused = torch.arange(int(counts.max()), device=counts.device) >= counts
            slots = selected[part, : is_unused.shape[1]]
            keys = cache.flatten(0, 1)[slots.where(~is_unused, slots[:, :1])].float()
            absorbed = absorb_queries(queries[part].clone(), weights, spec.nope_dim).float()
            scores = (absorbed @ keys.mT * spec.scale).masked_fill_(is_unused[:, None], -torch.inf)
            attended = scores.softmax(-1) @ keys[..., : spec.kv_lora_rank]
            project_values(attended.to(out.dtype), weights, out[part])

    def _turns(self, tokens: int, values_each: int) -> Iterator[slice]:
        """PyTorch's rounding depends on a tensor's size, so only single tokens are invariant."""
        step = 1 if self._spec.invariant else max(MAX_VALUES // values_each, 1)
        return (slice(start, start + step) for start in range(0, tokens, step))
