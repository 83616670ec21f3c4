"""Sparse attention in Triton. The kernels go by each token's row and position, and need no plan."""

import math

import torch
from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.attention.flashdecoding import tiles
from outrider_kernels.dependent_launch import launch_options
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.paged_tokens import PagedTokens
from outrider_kernels.sparse_attention.gathered import attend_to_blocks, merge_splits
from outrider_kernels.sparse_attention.indexer import compress_keys
from outrider_kernels.sparse_attention.reference import IndexerSpec, IndexerWeights
from outrider_kernels.sparse_attention.selection import BlockSelector, located, padded, tile_keys

MAX_SPLITS = 32


class FusedSparseAttention:
    """Scores every block, selects the best by a search over the scores' bits, and gathers them."""

    def __init__(self, spec: AttentionSpec, indexer: IndexerSpec, fast_paths: FastPaths) -> None:
        self._spec, self._indexer = spec, indexer
        self._launch = launch_options(FastPath.DEPENDENT_LAUNCH in fast_paths)
        self._paging = {"PAGE_TOKENS": spec.page_tokens, "BLOCK_TOKENS": indexer.block_tokens}
        self._selector = BlockSelector(indexer, spec, fast_paths)
        self._programs = 4 * tiles.multiprocessors(spec.device)

    def index(
        self,
        projected: Tensor,
        weights: IndexerWeights,
        cos_sin: Tensor,
        block_cos_sin: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
    ) -> Tensor:
        queries = projected.new_empty(len(projected), self._indexer.heads, self._indexer.head_dim)
        compress_keys[(len(projected),)](
            *(projected, *weights, cos_sin, block_cos_sin, queries, index_cache),
            *(*located(tokens), index_cache.stride(0), cos_sin.shape[1]),
            ROTARY_DIM=self._indexer.rotary_dim,
            num_warps=2,
            **self._selector.sizes | self._paging | self._launch,
        )
        return queries

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        index_queries: Tensor,
        index_cache: Tensor,
        tokens: PagedTokens,
        max_kv_count: int,
    ) -> Tensor:
        spec, count = self._spec, len(queries)
        slots = self._selector(index_queries, None, index_cache, tokens, max_kv_count)
        group, out = spec.query_heads // spec.kv_heads, queries.new_empty(queries.shape)
        splits = min(max(self._programs // (count * spec.kv_heads), 1), MAX_SPLITS)
        partials = log_sums = None
        if spec.invariant or splits == 1:
            splits = 1
        else:
            log_sums = out.new_empty(count, spec.query_heads, splits, dtype=torch.float32)
            partials = log_sums.new_empty(*log_sums.shape, spec.head_dim)
        sizes = {"HEAD_DIM": spec.head_dim, "BLOCK_DIM": padded(spec.head_dim), **self._launch}
        attend_to_blocks[(count * spec.kv_heads, splits)](
            *(queries, cache[0], cache[1], slots, tokens.positions, out, partials, log_sums),
            *(queries.stride(0), cache.stride(1), slots.stride(0)),
            SCALE_LOG2=spec.scale * math.log2(math.e),
            KV_HEADS=spec.kv_heads,
            GROUP=group,
            TOP_BLOCKS=self._indexer.top_blocks,
            BLOCK_M=padded(group),
            BLOCK_N=tile_keys(spec.head_dim, spec.dtype),
            num_stages=self._selector.stages,
            **sizes | self._paging,
        )
        if partials is not None:
            merge_splits[(count * spec.query_heads,)](
                partials, log_sums, out, splits, MAX_SPLITS, **sizes
            )
        return out
