"""Sparse attention in plain PyTorch: the reference, and the CPU's path."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.paged_tokens import PagedTokens


class IndexerSpec(NamedTuple):
    """The indexer's sizes. A block is `block_tokens` tokens in a row, and lies within a page."""

    heads: int
    head_dim: int
    rotary_dim: int
    block_tokens: int
    top_blocks: int

    def cache_shape(self, pages: int, page_tokens: int) -> tuple[int, ...]:
        """A page has its tokens' keys, from which a block is finished, and then its blocks'."""
        return pages, page_tokens + page_tokens // self.block_tokens, self.head_dim


class IndexerWeights(NamedTuple):
    """The RMSNorms of the indexer's queries and of its compressed keys."""

    query_norm: Tensor  # [head_dim]
    key_norm: Tensor  # [head_dim]
    eps: float


class TorchSparseAttention:
    """Loops over sequences, and masks what was not selected."""

    def __init__(self, spec: AttentionSpec, indexer: IndexerSpec) -> None:
        self._spec, self._indexer = spec, indexer

    def index(
        self,
        projected: Tensor,
        weights: IndexerWeights,
        cos_sin: Tensor,
        block_cos_sin: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
    ) -> Tensor:
        if self._spec.invariant and len(projected) > 1:
            each = [
                self.index(projected[at], weights, cos_sin[at], block_cos_sin[at], index_cache, one)
                for at, one in tokens.one_by_one()
            ]
            return torch.cat(each)
        size, page_tokens = self._indexer.block_tokens, tokens.page_tokens
        pages = tokens.page_table[tokens.rows, tokens.positions // page_tokens].long()
        offsets = tokens.positions % page_tokens
        index_cache[pages, offsets] = projected[:, -1]
        ends = offsets % size == size - 1
        pages, offsets = pages[ends, None], offsets[ends, None]
        members = index_cache[pages, offsets - torch.arange(size, device=pages.device)]
        means = members.float().mean(1, keepdim=True)
        keys = self._norm_and_rotate(means, weights.key_norm, weights.eps, block_cos_sin[ends])
        index_cache[pages, page_tokens + offsets // size] = keys
        return self._norm_and_rotate(projected[:, :-1], weights.query_norm, weights.eps, cos_sin)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        index_queries: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        if self._spec.invariant and len(queries) > 1:
            each = [
                self.attend(queries[at].clone(), cache, index_queries[at], index_cache, one, 0)
                for at, one in tokens.one_by_one()
            ]
            return torch.cat(each)
        out, page_tokens = queries.new_empty(queries.shape), tokens.page_tokens
        for span, positions, pages in tokens.sequences():
            block_keys = index_cache[pages, page_tokens:].flatten(0, 1)
            visible = self._visible(index_queries[span], block_keys, positions)
            (seen,) = visible.any(0).nonzero(as_tuple=True)
            keys, values = cache[:, None, pages[seen // page_tokens], seen % page_tokens]
            q, k, v = (one.transpose(1, 2) for one in (queries[None, span], keys, values))
            out[span] = scaled_dot_product_attention(
                q, k, v, visible[:, seen], scale=self._spec.scale, enable_gqa=True
            )[0].transpose(0, 1)
        return out

    def _visible(self, queries: Tensor, block_keys: Tensor, positions: range) -> Tensor:
        """[queries, keys]. Of blocks with equal scores, the earlier one wins."""
        size, top_blocks = self._indexer.block_tokens, self._indexer.top_blocks
        keys = torch.arange(positions.stop, device=queries.device)
        own, block_count = keys[positions.start :, None], positions.stop // size
        if block_count <= top_blocks:
            return keys <= own
        complete = (own + 1) // size
        scores = (queries.float() @ block_keys[:block_count].float().T).relu().sum(1)
        scores.masked_fill_(keys[:block_count] >= complete, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_blocks]
        chosen = (keys[: block_count + 1] == complete).scatter_(1, best, value=True)
        return chosen[:, keys // size] & (keys <= own)

    def _norm_and_rotate(self, x: Tensor, weight: Tensor, eps: float, cos_sin: Tensor) -> Tensor:
        x = torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
        return rotated(x, cos_sin, self._indexer.rotary_dim).to(self._spec.dtype)


def rotated(x: Tensor, cos_sin: Tensor, rotary_dim: int) -> Tensor:
    """RoPE on the first `rotary_dim` channels of [tokens, heads, head_dim]."""
    half = rotary_dim // 2
    cos, sin = (part[:, None, :half] for part in cos_sin.chunk(2, 1))
    low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
